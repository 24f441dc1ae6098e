// Orders basic blocks so that a loop's body precedes its exits and both arms of a branch precede their join, wherever
// the compiler placed them. Diverged lanes that always advance the earliest block then reconverge as on hardware.
#include "sim/exec/program.h"

namespace sim {
namespace {

constexpr int kMaxLoopDepth = 32;  // Deeper loops keep the order of the text, which only delays reconvergence.

struct Node {
  u32 begin = 0, end = 0;
  std::vector<u32> successors;
  u32 visit = 0, low = 0;
  bool unassigned = false;  // Belongs to the subgraph being split, and to none of its components yet.
};

// Tarjan's strongly connected components of a subgraph, last first. Each ends with the node it was entered at.
std::vector<std::vector<u32>> components(std::vector<Node>& nodes, const std::vector<u32>& members) {
  std::vector<std::vector<u32>> found;
  std::vector<u32> open;
  std::vector<std::pair<u32, size_t>> path;
  u32 visits = 0;
  for (u32 id : members) nodes[id].visit = 0, nodes[id].unassigned = true;
  auto enter = [&](u32 id) {
    nodes[id].visit = nodes[id].low = ++visits;
    open.push_back(id);
    path.emplace_back(id, 0);
  };
  for (u32 root : members) {
    if (!nodes[root].visit) enter(root);
    while (!path.empty()) {
      u32 id = path.back().first;
      Node& node = nodes[id];
      if (path.back().second < node.successors.size()) {
        u32 next = node.successors[path.back().second++];
        if (!nodes[next].unassigned) continue;
        if (nodes[next].visit) node.low = std::min(node.low, nodes[next].visit);
        else enter(next);
        continue;
      }
      path.pop_back();
      if (!path.empty()) nodes[path.back().first].low = std::min(nodes[path.back().first].low, node.low);
      if (node.low != node.visit) continue;
      for (found.emplace_back(); node.unassigned; open.pop_back()) {
        nodes[open.back()].unassigned = false;
        found.back().push_back(open.back());
      }
    }
  }
  return found;
}

void append_in_order(std::vector<Node>& nodes, const std::vector<u32>& members, int depth, std::vector<u32>& order) {
  std::vector<std::vector<u32>> found = components(nodes, members);
  for (auto loop = found.rbegin(); loop != found.rend(); ++loop) {
    order.push_back(loop->back());
    loop->pop_back();
    std::reverse(loop->begin(), loop->end());
    if (!loop->empty() && depth < kMaxLoopDepth) append_in_order(nodes, *loop, depth + 1, order);
    else order.insert(order.end(), loop->begin(), loop->end());
  }
}

}  // namespace

void order_control_flow(std::span<Instruction> code, u32 first_rank) {
  u32 first = code.front().index;
  for (Instruction& instruction : code) {
    if (!instruction.targets.empty() || !instruction.falls_through) instruction.ends_block = true;
    for (u32 target : instruction.targets)
      if (target > first) code[target - first - 1].ends_block = true;
  }
  std::vector<Node> nodes;
  std::vector<u32> node_at(code.size()), all, order;
  for (u32 i = 0; i < code.size(); ++i) {
    if (i == 0 || code[i - 1].ends_block) all.push_back(nodes.size()), nodes.emplace_back().begin = i;
    nodes.back().end = i + 1;
    node_at[i] = all.back();
  }
  for (Node& node : nodes) {
    const Instruction& last = code[node.end - 1];
    for (u32 target : last.targets) node.successors.push_back(node_at[target - first]);
    if ((last.falls_through || last.guard) && node.end < code.size()) node.successors.push_back(node_at[node.end]);
  }
  append_in_order(nodes, all, 0, order);
  for (u32 id : order)
    for (u32 i = nodes[id].begin; i < nodes[id].end; ++i) code[i].rank = first_rank++;
}

}  // namespace sim
