//go:build linux

package capi

// #include "table.h"
import "C"

import (
	"github.com/gpumem/gpumem/capi/internal/service"
	"github.com/gpumem/gpumem/cuda"
)

//export gpumemElasticAlloc
func gpumemElasticAlloc(stream C.gpumem_stream, size C.int64_t, pool C.gpumem_pool, address *C.uintptr_t) C.gpumem_status {
	return callFor(address, func(s *service.Service) (cuda.DevicePtr, error) {
		return s.AllocElastic(streamOf(stream), int64(size), service.ID(pool))
	})
}

//export gpumemElasticBack
func gpumemElasticBack(address C.uintptr_t, stream C.gpumem_stream, offset, size C.int64_t) C.gpumem_status {
	return call(func(s *service.Service) error {
		return s.Back(cuda.DevicePtr(address), streamOf(stream), int64(offset), int64(size))
	})
}

//export gpumemElasticGiveBack
func gpumemElasticGiveBack(address C.uintptr_t, offset, size C.int64_t) C.gpumem_status {
	return call(func(s *service.Service) error { return s.GiveBack(cuda.DevicePtr(address), int64(offset), int64(size)) })
}
