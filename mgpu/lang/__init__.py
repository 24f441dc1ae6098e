"""What a kernel body calls.

the kernel      spec, kernel, trace, context, scratch, workspace, reallocation, dependent_launch, launch_control
scalars         scalars, operations, control, divisibility, intrinsics, inline_ptx, printing, partition
threads         threads, groups, branches, clusters
memory          addresses, indexing, refs, transforms
waiting         barriers, cta_barriers, cluster_barriers, grid_barrier, semaphores, ring
arrays          array/, random
copies          tma/, cp_async
tensor cores    mma, wgmma, accumulator, matrix_descriptors, tcgen05/, gemm/
profiling       marks, profiler, timeline
"""
