#include "sim/instructions/system_calls.h"

#include <cstdio>

namespace sim {
namespace {

constexpr int kMaxFieldWidth = 4096;

std::string read_string(Warp& warp, int lane, u64 address) {
  if (!address) return "(null)";
  std::string text;
  while (char c = *warp.resolve(Space::generic, address + text.size(), 1, 1, false, lane).data()) text += c;
  return text;
}

// Formats as the device's printf does. Each conversion is rebuilt from checked parts before the host's printf sees it.
class Formatter {
 public:
  Formatter(Warp& warp, int lane, u64 format, u64 arguments)
      : warp_(warp), lane_(lane), format_(read_string(warp, lane, format)), next_(arguments) {}

  std::string run() {
    while (at_ < format_.size()) format_[at_] == '%' ? convert() : out_.push_back(format_[at_++]);
    return out_;
  }
  u32 count = 0;

 private:
  u64 take(int bytes) {
    u64 value = 0;
    next_ = round_up(next_, bytes);
    std::memcpy(&value, warp_.resolve(Space::generic, next_, bytes, 1, false, lane_).data(), bytes);
    next_ += bytes, ++count;
    return value;
  }

  std::string span_of(const char* characters) {
    size_t start = std::exchange(at_, std::min(format_.find_first_not_of(characters, at_), format_.size()));
    return format_.substr(start, at_ - start);
  }

  std::string number() {
    if (format_[at_] == '*') return ++at_, cat(std::clamp<s32>(take(4), 0, kMaxFieldWidth));
    std::string digits = span_of("0123456789");
    return digits.empty() ? "" : cat(std::min(std::atoi(digits.substr(0, 9).c_str()), kMaxFieldWidth));
  }

  template <class T>
  void print(const std::string& specification, T value) {
    std::string text(std::snprintf(nullptr, 0, specification.c_str(), value), 0);
    std::snprintf(text.data(), text.size() + 1, specification.c_str(), value);
    out_ += text;
  }

  void convert() {
    size_t start = at_++;
    std::string specification = "%" + span_of("-+ #0");
    specification += number();
    if (format_[at_] == '.') ++at_, specification += "." + number();
    std::string length = span_of("hlzjtL");
    int bits = length == "hh" ? 8 : length == "h" ? 16 : length.empty() ? 32 : 64, bytes = bits == 64 ? 8 : 4;
    char kind = format_[at_];
    at_ += at_ < format_.size();
    auto is = [&](std::string_view kinds) { return kinds.find(kind) != kinds.npos; };
    if (is("di")) print(specification + "lld", static_cast<long long>(sign_extend(take(bytes), bits)));
    else if (is("ouxX"))
      print(specification + "ll" + kind, static_cast<unsigned long long>(take(bytes) & low_bits(bits)));
    else if (is("fFeEgGaA")) print(specification + kind, std::bit_cast<double>(take(8)));
    else if (is("c")) print(specification + kind, int(take(4)));
    else if (is("s")) print(specification + kind, read_string(warp_, lane_, take(8)).c_str());
    else if (is("p")) out_ += cat(Hex{take(8)});
    else out_ += is("%") ? "%" : format_.substr(start, at_ - start);
  }

  Warp& warp_;
  int lane_;
  std::string format_, out_;
  size_t at_ = 0;
  u64 next_;
};

void print(Warp& warp, Mask lanes, const CallSite& site) {
  for (int lane : Lanes{lanes}) {
    std::vector<Argument> arguments = read_arguments(warp, lane, site.caller->frame, site.arguments);
    Formatter formatter(warp, lane, word_of(arguments[0]), word_of(arguments[1]));
    std::string text = formatter.run();
    std::fwrite(text.data(), 1, text.size(), stdout);
    std::memcpy(arguments[0].data, &formatter.count, sizeof formatter.count);
    write_arguments(warp, lane, site.caller->frame, site.results, arguments);
  }
  std::fflush(stdout);
}

void fail_assertion(Warp& warp, Mask lanes, const CallSite& site) {
  int lane = first_lane(lanes);
  std::vector<Argument> arguments = read_arguments(warp, lane, site.caller->frame, site.arguments);
  warp.fault(Kind::trap, cat("assertion failed in ", warp.name(lane_bit(lane)), ": ",
                             read_string(warp, lane, word_of(arguments[0])), " (",
                             read_string(warp, lane, word_of(arguments[1])), ":", u32(word_of(arguments[2])), ")"));
}

}  // namespace

void decode_system_call(Decoder& d, std::string_view name, const CallSite& site) {
  if (name == "vprintf" && site.arguments.size() == 2) {
    d.communicates();
    d.run([=](Warp& warp, Mask lanes) { print(warp, lanes, site); });
  } else if (name == "__assertfail" && site.arguments.size() == 5) {
    d.run([=](Warp& warp, Mask lanes) { fail_assertion(warp, lanes, site); });
  } else {
    d.fail(cat("`", name, "` has no body; the simulator provides only vprintf and __assertfail"));
  }
}

}  // namespace sim
