// What the benchmark cannot do from Python: call PyTorch's allocator directly, and replace it between two steps.
#include <c10/cuda/CUDACachingAllocator.h>

#include <chrono>
#include <cmath>
#include <cstdio>
#include <random>

namespace caching = c10::cuda::CUDACachingAllocator;

extern "C" C10_EXPORT caching::CUDAAllocator* current_allocator() { return caching::get(); }

// Each tensor carries its own deleter, so it goes back to the allocator that made it.
extern "C" C10_EXPORT void use_allocator(caching::CUDAAllocator* allocator) {
  caching::allocator.store(allocator);
  c10::SetAllocator(c10::kCUDA, allocator);
}

// Returns the seconds to free one of so many live blocks and allocate another, as a tensor's destructor and constructor do.
// Sizes are log-uniform from 256 bytes to the largest. Unless distinct is 0, only so many are drawn, and they repeat.
extern "C" C10_EXPORT double pair_seconds(int live, int distinct, int largest) try {
  c10::Allocator* allocator = c10::GetAllocator(c10::kCUDA);
  std::mt19937 random(0);
  auto draw = [&] { return static_cast<size_t>(std::exp2(8 + (std::log2(largest) - 8) * (random() / 4294967296.0))); };
  std::vector<size_t> repeating(distinct);
  for (auto& bytes : repeating) bytes = draw();
  auto size = [&] { return distinct ? repeating[random() % distinct] : draw(); };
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
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / plan.size();
} catch (const std::exception& error) {  // it must not reach ctypes
  std::fprintf(stderr, "%s\n", error.what());
  return NAN;
}
