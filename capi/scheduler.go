//go:build linux

package capi

import (
	"runtime"
	"sync/atomic"
	"time"
)

// A thread of C's keeps one of Go's processors between its calls. If no other goroutine has run there
// for 10 ms, Go's monitor takes the thread for a hog, and from then on takes the processor away within
// some 70 µs of each call. The next call must get it back and wake the monitor, which takes microseconds.
//
// Idle processors are reused latest first. So a goroutine that wakes now and then runs on the one that was
// taken away, and the monitor starts counting afresh. A Go program has such goroutines of its own.
const (
	tickEvery = 3 * time.Millisecond
	// quietTicks without a call end the ticking, so that an idle process sleeps.
	quietTicks = 100
)

// ticksLeft is 0 while nothing ticks.
var ticksLeft atomic.Int32

// noteCall keeps the ticking going.
func noteCall() {
	if ticksLeft.Load() != quietTicks && ticksLeft.Swap(quietTicks) == 0 {
		go tick()
	}
}

func tick() {
	for {
		time.Sleep(tickEvery)
		runtime.Gosched() // the monitor counts only goroutines that come from a run queue, and not one that a timer wakes
		if ticksLeft.Add(-1) == 0 {
			return
		}
	}
}
