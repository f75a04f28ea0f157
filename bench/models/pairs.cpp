// Times PyTorch's current allocator, called as a tensor's constructor and destructor call it.
#include <c10/cuda/CUDACachingAllocator.h>

#include <chrono>
#include <cmath>
#include <random>

// Returns the nanoseconds to free one of so many live blocks and allocate one of a log-uniform size.
extern "C" C10_EXPORT double pair_nanoseconds(int live) {
  c10::Allocator* allocator = c10::GetAllocator(c10::kCUDA);
  std::mt19937 random(0);
  auto size = [&] { return static_cast<size_t>(std::exp2(8 + 14 * (random() / 4294967296.0))); };
  std::vector<c10::DataPtr> held(live);
  std::vector<std::pair<int, size_t>> plan(50000);
  for (auto& block : held) block = allocator->allocate(size());
  for (auto& step : plan) step = {random() % live, size()};
  auto start = std::chrono::steady_clock::now();
  for (int pass = 0; pass < 2; pass++) {  // the first fills the cache
    start = std::chrono::steady_clock::now();
    for (auto [i, bytes] : plan) {
      held[i].clear();
      held[i] = allocator->allocate(bytes);
    }
  }
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count() / plan.size();
}
