// Package nvml reads how much GPU memory each process holds, through NVIDIA's
// management library. It works on Linux, and elsewhere [Open] returns [ErrUnavailable].
package nvml

import (
	"errors"
	"fmt"
	"sync"

	"github.com/gpumem/gpumem/cuda"
)

var (
	// ErrUnavailable means that this build or this machine has no working NVML.
	ErrUnavailable = errors.New("nvml: unavailable")
	// ErrClosed means that the Monitor is not open.
	ErrClosed = errors.New("nvml: monitor is closed")
)

// Monitor is a [cuda.Monitor]. Its methods are safe for concurrent use.
type Monitor struct {
	mu      sync.Mutex // held through each query, so that Close waits for it
	library *library   // nil once closed
}

var _ cuda.Monitor = (*Monitor)(nil)

// Open loads NVML. If it cannot, the error wraps [ErrUnavailable].
func Open() (*Monitor, error) { return start(load("libnvidia-ml.so.1")) }

func start(l *library, err error) (*Monitor, error) {
	if err == nil {
		if ret := l.start(); ret != success {
			err = failure("nvmlInit", ret)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	return &Monitor{library: l}, nil
}

// Usage describes the GPU or MIG instance that CUDA knows by this UUID. What
// NVML denies or cannot tell is marked as unknown in the result.
func (m *Monitor) Usage(gpu cuda.UUID) (cuda.Usage, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.library == nil {
		return cuda.Usage{}, ErrClosed
	}
	return m.library.usage(gpu)
}

// Close waits for running queries and releases NVML. Closing again does nothing.
func (m *Monitor) Close() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	l := m.library
	if m.library = nil; l != nil {
		if ret := l.shutdown(); ret != success {
			return failure("nvmlShutdown", ret)
		}
	}
	return nil
}
