//go:build linux && cgo

package onnxruntime

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"

	ort "github.com/yalue/onnxruntime_go"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/snapshot"
)

// Device serves the CUDA provider's tensors, weights and scratch on one GPU.
//
// The provider frees a buffer as soon as its last kernel is queued, does not say on
// which stream, and destroys its own streams without notice. So each session runs on a
// stream that you have leased, and any other stream is refused.
type Device struct {
	registration registration
	allocator    *alloc.Allocator
	pool         *alloc.Pool
	// idle runs no work. It owns the buffers for which the provider names no stream.
	idle    alloc.Stream
	streams sync.Map // the alloc.Stream of each session, by its handle
}

// RegisterDevice offers a's device memory to the sessions that [Device.AppendCUDA] sets
// up. Their buffers are in a pool named "onnxruntime", which has the given options. It
// leases one stream until Close. There can be one Device for each GPU.
func RegisterDevice(ctx context.Context, a *alloc.Allocator, options ...alloc.PoolOption) (*Device, error) {
	at := place{kind: "Cuda"}
	err := a.Do(func() (err error) {
		at.device, err = a.Driver().CtxGetDevice()
		return err
	})
	if err != nil {
		return nil, err
	}
	d, err := newDevice(ctx, a, options)
	if err != nil {
		return nil, err
	}
	if d.registration, err = register(d, at); err != nil {
		return nil, errors.Join(err, d.release())
	}
	return d, nil
}

func newDevice(ctx context.Context, a *alloc.Allocator, options []alloc.PoolOption) (d *Device, err error) {
	d = &Device{allocator: a}
	if d.pool, err = a.NewPool("onnxruntime", options...); err != nil {
		return nil, err
	}
	if d.idle, err = a.Stream(ctx); err != nil {
		return nil, errors.Join(err, d.pool.Close())
	}
	return d, nil
}

// refusals says why each of the provider's options cannot be set.
var refusals = map[string]string{
	"device_id":               "the allocator decides the device",
	"has_user_compute_stream": "the session runs on the stream that is passed",
	"user_compute_stream":     "the session runs on the stream that is passed",
	"enable_cuda_graph":       "its graphs would go on using buffers that it has freed",
	"gpu_mem_limit":           "it would have no effect: pass alloc.PoolLimit to RegisterDevice",
	"gpu_external_alloc":      "gpumem is the allocator",
}

// AppendCUDA takes the place of options.AppendExecutionProviderCUDA. The session will
// allocate from gpumem and run on s, which must stay leased until it is destroyed.
// Sessions on different streams run side by side.
//
// provider has further options of the CUDA provider, or is nil. The error is
// [alloc.ErrUnsupported] for enable_cuda_graph, and for those that choose the device,
// the stream or the allocator.
func (d *Device) AppendCUDA(options *ort.SessionOptions, s alloc.Stream, provider map[string]string) error {
	raw, err := d.addStream(s)
	if err != nil {
		return err
	}
	settings, err := providerSettings(provider, d.registration.place.device, raw)
	if err != nil {
		return err
	}
	if err := d.registration.use(options); err != nil {
		return err
	}
	cudaOptions, err := ort.NewCUDAProviderOptions()
	if err != nil {
		return err
	}
	if err = cudaOptions.Update(settings); err == nil {
		err = options.AppendExecutionProviderCUDA(cudaOptions)
	}
	return errors.Join(err, cudaOptions.Destroy())
}

func providerSettings(given map[string]string, device cuda.Device, raw cuda.Stream) (map[string]string, error) {
	for _, key := range slices.Sorted(maps.Keys(given)) {
		if reason := refusals[key]; reason != "" && (key != "enable_cuda_graph" || given[key] != "0") {
			return nil, fmt.Errorf("%w: the CUDA provider's option %s: %s", alloc.ErrUnsupported, key, reason)
		}
	}
	settings := map[string]string{
		"device_id":               strconv.Itoa(int(device)),
		"has_user_compute_stream": "1", // without which it ignores the next
		"user_compute_stream":     strconv.FormatUint(uint64(raw), 10),
	}
	maps.Copy(settings, given)
	return settings, nil
}

func (d *Device) addStream(s alloc.Stream) (handle cuda.Stream, err error) {
	err = s.Do(func(raw cuda.Stream) error {
		if s.Allocator() != d.allocator {
			return alloc.ErrOtherAllocator
		}
		handle = raw
		d.streams.Store(raw, s)
		return nil
	})
	return handle, err
}

func (d *Device) alloc(size int64, raw cuda.Stream) (cuda.DevicePtr, error) {
	if raw == 0 {
		return d.allocForAnyStream(size)
	}
	known, ok := d.streams.Load(raw)
	if !ok {
		return 0, fmt.Errorf("%w: the session's stream is not leased from gpumem: set it up with Device.AppendCUDA", alloc.ErrUnsupported)
	}
	s := known.(alloc.Stream)
	b, err := d.pool.Alloc(s, size)
	if err != nil {
		return 0, err
	}
	p, err := b.On(s)
	if err != nil {
		return 0, errors.Join(err, b.Free())
	}
	return p, nil
}

// allocForAnyStream serves weights and some scratch. The provider may write to such a
// buffer at once, from any stream or by cudaMemcpy, so the memory's earlier work must
// have finished. It may free it while any session's kernels still use it.
func (d *Device) allocForAnyStream(size int64) (cuda.DevicePtr, error) {
	b, err := d.pool.Alloc(d.idle, size)
	if err != nil {
		return 0, err
	}
	// Under pressure, the allocator makes a stream wait for the memory that it is given.
	err = d.idle.Sync(context.Background())
	for raw, s := range d.streams.Range {
		if _, refused := b.On(s.(alloc.Stream)); errors.Is(refused, alloc.ErrReleased) {
			d.streams.CompareAndDelete(raw, s)
		} else {
			err = errors.Join(err, refused)
		}
	}
	p, refused := b.On(d.idle)
	if err = errors.Join(err, refused); err != nil {
		return 0, errors.Join(err, b.Free())
	}
	return p, nil
}

func (d *Device) free(p cuda.DevicePtr) error { return d.allocator.FreeAddress(p) }

// Stats returns the counters of ONNX Runtime's pool.
func (d *Device) Stats() snapshot.PoolStats { return d.pool.Stats() }

// Close undoes RegisterDevice. While ONNX Runtime has live buffers it changes nothing
// and returns [alloc.ErrBusy]. No session may be running.
func (d *Device) Close() error {
	stats := d.Stats()
	err := d.registration.close(stats.Allocs - stats.Frees)
	if errors.Is(err, alloc.ErrBusy) || errors.Is(err, alloc.ErrClosed) {
		return err
	}
	return errors.Join(err, d.release())
}

func (d *Device) release() error { return errors.Join(d.idle.Release(), d.pool.Close()) }
