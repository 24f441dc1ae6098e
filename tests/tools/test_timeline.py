import json
import re

import pytest

RELAY = """
    def relay(ctx, x, out, ring):
        with mgpu.when(mgpu.warp_idx() == 4), mgpu.loop(6) as i:
            slot = ring.produce()
            mgpu.nanosleep(2000)
            ctx.async_copy(src_ref=x, dst_ref=slot.buffers, gmem_slice=i, barrier=slot.full)
        with mgpu.when(mgpu.warpgroup_idx() == 0), mgpu.loop(6) as i:
            slot = ring.consume()
            with ctx.named_region("$tore [b]<i>"):
                row = mgpu.FragmentedArray.load_strided(slot.buffers)
                row.store_untiled(mgpu.memref_slice(out, (mgpu.block_idx(), i)))
            ring.release()

    x = np.zeros((6, 128), np.float32)
    kernel = mgpu.as_gpu_kernel(relay, (2, 1, 1), (256, 1, 1), x, np.stack([x, x]), mgpu.Ring(x[0], stages=1))
    def twice(x):
        return kernel(kernel(x)[0])
"""


def test_the_timeline_says_who_waits_on_whom_and_where(command, write, tmp_path, monkeypatch):
    subject = write(RELAY) + ":kernel"
    status, out, _ = command("timeline", subject, "--block", 1, "--json", "t.json", "--plot", "t.png")
    assert status == 0 and out.startswith("relay, block 1, on ")
    consumer, producer = re.split(r"^warp 4 \(load\)", out.split("\n\n")[1], flags=re.M)
    assert re.search(r"waiting on loads issued by warp 4 +6 +k.py:8", consumer)
    assert re.search(r"in \$tore \[b\]<i> +6", consumer)
    # Its first lap finds the slot free.
    assert re.search(r"waiting on warps 0-3 +5 +k.py:4", producer)
    assert (tmp_path / "t.png").read_bytes().startswith(b"\x89PNG")
    assert command("timeline", "t.json")[1] == out

    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    signals = {(event["tid"], event["ts"]) for event in events if event.get("cat") == "signal"}
    ended = [event for event in events if "ended_by" in event.get("args", {})]
    assert ended and all((x["args"]["from_tid"], x["args"]["from_ts"]) in signals for x in ended)
    assert all(event["args"]["from_ts"] <= event["ts"] for event in ended)
    assert "has no block 0" in command("timeline", "t.json", "--block", 0)[2]
    assert "the block ends at" in command("timeline", "t.json", "--window", "9000000:")[2]
    monkeypatch.setenv("COLUMNS", "70")
    narrow = command("timeline", "t.json")[1]
    assert re.search(r"^warp 4 \(load\)\n(.+\n)+.*waiting on warps 0-3 +5 +k.py:4$", narrow, re.M)


@pytest.mark.parametrize(
    "arguments, complaint",
    [
        (("k.py:kernel", "--block", 7), "no block 7 to profile"),
        (("k.py:twice", "--args", "f32:6x128"), "Choose one with --kernel: 1 is relay, 2 is relay"),
        (("k.py:kernel", "--window", "5:2"), "not a window"),
        (("other.json",), "not a trace from mgpu's profiler"),
        (("endless.json",), "not a trace from mgpu's profiler"),
    ],
)
def test_timeline_refusals(command, write, tmp_path, arguments, complaint):
    write(RELAY)
    (tmp_path / "other.json").write_text('{"traceEvents": []}')
    track = {"ph": "M", "name": "thread_name", "tid": 1, "args": {"name": "block 0, warp 0"}}
    marks = [{"ph": phase, "name": "a", "tid": 1, "ts": time} for phase, time in (("B", 0), ("E", float("inf")))]
    (tmp_path / "endless.json").write_text(json.dumps({"traceEvents": [track, *marks]}))
    status, _, error = command("timeline", *arguments)
    assert status and complaint in error and error.count("\n") == 1
