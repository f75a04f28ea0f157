//go:build linux

package capi

// #include "table.h"
//
// static inline gpumem_status run_work(gpumem_work work, uintptr_t context) { return work((void *)context); }
import "C"

import (
	"errors"
	"unsafe"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capi/internal/service"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/sleep"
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

//export gpumemPoolSleep
func gpumemPoolSleep(pool C.gpumem_pool, keepContents C.int32_t) C.gpumem_status {
	return call(func(s *service.Service) error { return s.Sleep(service.ID(pool), alloc.Contents(keepContents != 0)) })
}

//export gpumemPoolWake
func gpumemPoolWake(pool C.gpumem_pool) C.gpumem_status {
	return call(func(s *service.Service) error { return s.Wake(service.ID(pool)) })
}

//export gpumemPoolMarkChanged
func gpumemPoolMarkChanged(pool C.gpumem_pool, address C.uintptr_t) C.gpumem_status {
	return call(func(s *service.Service) error { return s.MarkChanged(service.ID(pool), cuda.DevicePtr(address)) })
}

func idsOf(pools *C.gpumem_pool, count C.size_t) []service.ID {
	return unsafe.Slice((*service.ID)(pools), count)
}

//export gpumemSleep
func gpumemSleep(discard *C.gpumem_pool, count C.size_t, slept *C.gpumem_slept) C.gpumem_status {
	return call(func(s *service.Service) (err error) {
		*(*sleep.Slept)(unsafe.Pointer(slept)), err = s.SleepAll(idsOf(discard, count))
		return err
	})
}

//export gpumemWake
func gpumemWake(leave *C.gpumem_pool, count C.size_t) C.gpumem_status {
	return call(func(s *service.Service) error { return s.WakeAll(idsOf(leave, count)) })
}

//export gpumemGraphCheck
func gpumemGraphCheck(graph C.gpumem_graph) C.gpumem_status {
	return call(func(s *service.Service) error { return s.CheckAwake(service.ID(graph)) })
}

//export gpumemSetHostCache
func gpumemSetHostCache(bytes C.int64_t) C.gpumem_status {
	return call(func(s *service.Service) error { return s.SetHostCache(int64(bytes)) })
}

//export gpumemBudgetBegin
func gpumemBudgetBegin(device C.int32_t) C.gpumem_status {
	return call(func(s *service.Service) error { return s.BeginBudget(cuda.Device(device)) })
}

//export gpumemBudgetEnd
func gpumemBudgetEnd(device C.int32_t, bytes *C.int64_t) C.gpumem_status {
	return call(func(s *service.Service) error { return s.EndBudget(cuda.Device(device), (*int64)(bytes)) })
}

var errWorkFailed = errors.New("the caller's work failed")

// callWith is like call, for a function that runs a C callback, work. If the callback fails, its status and the
// thread's error message are passed on unchanged.
func callWith(work C.gpumem_work, context C.uintptr_t, f func(*service.Service, func() error) error) C.gpumem_status {
	ofWork := C.gpumem_status(C.GPUMEM_OK)
	status := call(func(s *service.Service) error {
		err := f(s, func() error {
			if ofWork = C.run_work(work, context); ofWork != C.GPUMEM_OK {
				return errWorkFailed
			}
			return nil
		})
		if errors.Is(err, errWorkFailed) {
			return nil
		}
		return err
	})
	if status != C.GPUMEM_OK {
		return status
	}
	return ofWork
}

//export gpumemGraphRecord
func gpumemGraphRecord(stream C.gpumem_stream, pool C.gpumem_pool, work C.gpumem_work, context C.uintptr_t, graph *C.gpumem_graph) C.gpumem_status {
	return callWith(work, context, func(s *service.Service, run func() error) error {
		id, err := s.Record(streamOf(stream), service.ID(pool), run)
		*graph = C.gpumem_graph(id)
		return err
	})
}

//export gpumemGraphLaunch
func gpumemGraphLaunch(graph C.gpumem_graph, stream C.gpumem_stream) C.gpumem_status {
	return call(func(s *service.Service) error { return s.Launch(service.ID(graph), streamOf(stream)) })
}

//export gpumemGraphClose
func gpumemGraphClose(graph C.gpumem_graph) C.gpumem_status {
	return call(func(s *service.Service) error { return s.CloseRecorded(service.ID(graph)) })
}

//export gpumemLend
func gpumemLend(stream C.gpumem_stream, pool C.gpumem_pool, work C.gpumem_work, context C.uintptr_t) C.gpumem_status {
	return callWith(work, context, func(s *service.Service, run func() error) error {
		return s.LendPool(streamOf(stream), service.ID(pool), run)
	})
}

//export gpumemTransient
func gpumemTransient(address C.uintptr_t) C.gpumem_status {
	return call(func(s *service.Service) error { return s.MarkTransient(cuda.DevicePtr(address)) })
}
