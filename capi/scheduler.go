//go:build linux

package capi

import (
	"runtime"
	"sync/atomic"
	"time"
)

// This file keeps calls from C fast, by waking a goroutine every few milliseconds while C is calling.
//
// A C thread keeps one of the Go scheduler's processors (a P) between its calls. If no other goroutine has run
// on that processor for 10 ms, the runtime's monitor (sysmon) decides that the thread is hogging it. From then
// on the monitor takes the processor away within some 70 µs of each call. The next call must get a processor
// back and wake the monitor, which takes microseconds.
//
// The scheduler reuses the processor that became idle last. So a goroutine that wakes now and then runs on the
// processor that was taken away, and the monitor starts its 10 ms afresh. A Go program needs no ticking, since
// it has such goroutines of its own.
const (
	tickEvery = 3 * time.Millisecond
	// The ticking ends after quietTicks ticks without a call, so that an idle process can sleep.
	quietTicks = 100
)

// ticksLeft is 0 while nothing ticks.
var ticksLeft atomic.Int32

// noteCall starts the ticking, or keeps it going.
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
