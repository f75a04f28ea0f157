//go:build linux && cgo

package main

// #cgo CPPFLAGS: -I${SRCDIR}/../../capi
// #cgo CXXFLAGS: -std=c++17 -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror
// #include "kvcache.h"
// extern int copyAsync(uintptr_t dst, uintptr_t src, size_t size, uintptr_t stream);
import "C"

import (
	"errors"
	"log"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capi"
	"github.com/gpumem/gpumem/cuda"
)

// kvCache is the Go binding of the C++ library.
type kvCache struct {
	cache  *C.kv_cache
	c      *capi.Interface
	stream alloc.Stream
}

// driver makes the library's copies.
var driver cuda.Driver

//export copyAsync
func copyAsync(dst, src C.uintptr_t, size C.size_t, stream C.uintptr_t) C.int {
	if err := driver.MemcpyAsync(cuda.DevicePtr(dst), cuda.DevicePtr(src), int64(size), cuda.Stream(stream)); err != nil {
		log.Print(err)
		return 1
	}
	return 0
}

// openKVCache gives the library a table over the stream's allocator, and lends it the
// stream, which is of device 0.
func openKVCache(s alloc.Stream, limit int64) (*kvCache, error) {
	c, err := capi.Open(s.Allocator())
	if err != nil {
		return nil, err
	}
	raw, err := c.Lend(s)
	if err != nil {
		return nil, errors.Join(err, c.Close())
	}
	driver = s.Allocator().Driver()
	cache := C.kv_new((*C.gpumem_api)(c.Table()), C.gpumem_stream{handle: C.uintptr_t(raw)}, C.int64_t(limit), C.kv_copy(C.copyAsync))
	return &kvCache{cache, c, s}, nil
}

// Append queues a copy of a buffer of Go's to the end of a sequence.
func (k *kvCache) Append(sequence int, rows alloc.Buffer) error {
	p, err := rows.On(k.stream)
	if err != nil {
		return err
	}
	return k.stream.Do(func(cuda.Stream) error { // the library's CUDA calls need the context
		if message := C.kv_append(k.cache, C.int(sequence), C.kv_span{C.uintptr_t(p), C.size_t(rows.Size())}); message != nil {
			return errors.New(C.GoString(message))
		}
		return nil
	})
}

// Contents returns a view of the library's buffer, until the sequence's next Append.
func (k *kvCache) Contents(sequence int) (alloc.Buffer, error) {
	span := C.kv_contents(k.cache, C.int(sequence))
	b, err := k.stream.Allocator().Lookup(cuda.DevicePtr(span.address))
	if err != nil {
		return b, err
	}
	return b.Slice(0, int64(span.size))
}

// Close fails if the library leaked a buffer.
func (k *kvCache) Close() error {
	C.kv_delete(k.cache)
	return errors.Join(k.c.TakeBack(k.stream), k.c.Close())
}
