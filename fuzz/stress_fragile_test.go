package fuzz

import (
	"runtime"
	"sync"
	"testing"

	"github.com/gpumem/gpumem/cuda"
)

// A fragileDriver fails the test where a real one can crash: when a capture ends during a question about its stream.
type fragileDriver struct {
	cuda.Driver
	t     *testing.T
	locks sync.Map // a *sync.RWMutex for each stream
}

func (d *fragileDriver) lockOf(s cuda.Stream) *sync.RWMutex {
	lock, _ := d.locks.LoadOrStore(s, new(sync.RWMutex))
	return lock.(*sync.RWMutex)
}

func (d *fragileDriver) StreamGetCaptureInfo(s cuda.Stream, dst []cuda.GraphNode) (cuda.CaptureInfo, error) {
	if lock := d.lockOf(s); lock.TryRLock() {
		defer lock.RUnlock()
	} else {
		d.t.Errorf("stream %#x was asked about while its capture ended", s)
	}
	runtime.Gosched()
	return d.Driver.StreamGetCaptureInfo(s, dst)
}

func (d *fragileDriver) StreamEndCapture(s cuda.Stream) (cuda.Graph, error) {
	if lock := d.lockOf(s); lock.TryLock() {
		defer lock.Unlock()
	} else {
		d.t.Errorf("the capture of stream %#x ended during a question about it", s)
	}
	runtime.Gosched()
	return d.Driver.StreamEndCapture(s)
}
