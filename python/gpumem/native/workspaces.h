// Recognizes the allocations of cuBLAS's workspaces, so that they can be kept out of a gpumem.Pool.
//
// PyTorch allocates a workspace at a stream's first matrix product, and keeps it for good. A workspace in a
// gpumem.Pool would go to sleep with the pool, and break every later product. Nothing in a request says what it
// is for, so we search the call stack for the functions that allocate workspaces.
#pragma once

#include <dlfcn.h>
#include <unwind.h>

#include <algorithm>
#include <array>

namespace gpumem {

inline bool called_for_workspace() {
  static const auto makers = [] {
    void* torch = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    // at::cuda::getCurrentCUDABlasHandle, which has an argument since 2.12, and at::cuda::getCUDABlasLtWorkspace.
    return std::array{dlsym(torch, "_ZN2at4cuda24getCurrentCUDABlasHandleEv"), dlsym(torch, "_ZN2at4cuda24getCurrentCUDABlasHandleEb"),
                      dlsym(torch, "_ZN2at4cuda22getCUDABlasLtWorkspaceEv")};
  }();
  struct Search {
    int frames_left = 10;  // those functions are at most three calls above the allocator
    bool found = false;
  } search;
  auto look = [](_Unwind_Context* frame, void* state) {
    auto& search = *static_cast<Search*>(state);
    auto* function = reinterpret_cast<void*>(_Unwind_GetRegionStart(frame));
    search.found = function && std::ranges::count(makers, function) > 0;
    return search.found || --search.frames_left == 0 ? _URC_END_OF_STACK : _URC_NO_REASON;
  };
  _Unwind_Backtrace(look, &search);
  return search.found;
}

}  // namespace gpumem
