package history

import (
	"runtime"
	"slices"
	"strings"

	"github.com/gpumem/gpumem/snapshot"
)

const (
	// usualDepth is the depth up to which taking a stack allocates nothing.
	usualDepth = 128
	// MaxDepth bounds a stack. A deeper one keeps its innermost calls, and ends in
	// a frame that says so.
	MaxDepth = 1024

	module = "github.com/gpumem/gpumem/"
)

// Stack is a goroutine's calls, innermost first, as yet without names.
type Stack []uintptr

// Take returns the current stack, in room if that is long enough.
func Take(room Stack) Stack {
	const skip = 2 // runtime.Callers and Take
	room = room[:cap(room)]
	if depth := runtime.Callers(skip, room); depth < len(room) || len(room) >= MaxDepth {
		return room[:depth]
	}
	room = make(Stack, MaxDepth)
	return room[:runtime.Callers(skip, room)]
}

// Frames names the calls, leaving out the library's own at the top.
func (s Stack) Frames() (out []snapshot.Frame) {
	frames, last := runtime.CallersFrames(s), ""
	for more := len(s) > 0; more; {
		var f runtime.Frame
		f, more = frames.Next()
		if last = f.Function; len(out) > 0 || !ours(last) {
			out = append(out, snapshot.Frame{Function: f.Function, File: f.File, Line: f.Line})
		}
	}
	// Every goroutine's stack ends in goexit.
	if len(s) > MaxDepth/2 && last != "runtime.goexit" {
		out = append(out, snapshot.Frame{Function: "(outer calls left out)"})
	}
	return slices.Clip(out)
}

// Caller returns the call that entered the library.
func Caller() snapshot.Frame {
	var stack [8]uintptr
	if frames := Stack(stack[:runtime.Callers(2, stack[:])]).Frames(); len(frames) > 0 {
		return frames[0]
	}
	return snapshot.Frame{}
}

func ours(function string) bool {
	name, ok := strings.CutPrefix(function, module)
	return ok && slices.ContainsFunc([]string{"internal/", "alloc.", "capture.", "transfer."}, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}
