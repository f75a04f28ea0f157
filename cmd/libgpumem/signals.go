//go:build linux

package main

// #cgo CFLAGS: -std=gnu11 -Wall -Wextra -Wno-unused-parameter
// #cgo LDFLAGS: -Wl,--wrap=pthread_create -Wl,--wrap=crosscall2
import "C"

// gpumemGrowStack makes Go give the calling thread's goroutine a stack of 256 KiB, the next power of two above
// the frame of largeFrame. A signal handler without SA_ONSTACK runs on that stack, and would overrun the usual
// few KiB. The build sets gcshrinkstackoff, so the garbage collector does not shrink the stack again.
//
//export gpumemGrowStack
func gpumemGrowStack() { largeFrame(-1) }

// largeFrame has a frame of 128 KiB, so calling it grows the stack. If i is negative it touches none of the
// frame, so the pages cost no memory.
//
//go:noinline
func largeFrame(i int) byte {
	if i < 0 {
		return 0
	}
	var frame [128 << 10]byte
	frame[i] = 1
	return frame[i/2]
}
