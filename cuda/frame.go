package cuda

import (
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
)

// A frame is the memory of one driver call. C receives Go addresses as plain
// numbers, which neither keep their targets alive nor follow a stack that
// moves. So whatever C reads or writes is on the heap, which does not move,
// and is either part of a frame or held by one. Frames are pooled so that a
// call allocates nothing.
type frame struct {
	args   []uintptr
	held   []unsafe.Pointer
	list   []uintptr // scratch for an array of any length
	used   uintptr   // words of locals
	locals [32]uint64
}

var frames = sync.Pool{New: func() any { return new(frame) }}

func newFrame() *frame { return frames.Get().(*frame) }

func (f *frame) release() {
	for len(f.held) > 0 {
		last := len(f.held) - 1
		f.held[last], f.held = nil, f.held[:last]
	}
	f.used = 0
	frames.Put(f)
}

// local places v, which must hold no Go pointer, in f.
func local[T any](f *frame, v T) *T {
	end := f.used + (unsafe.Sizeof(v)+7)/8
	p := (*T)(unsafe.Pointer(&f.locals[f.used:end][0]))
	f.used, *p = end, v
	return p
}

// addr returns the address of a part of a frame.
func addr[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }

// hold returns the address of s's elements, or 0 if there are none. It is good
// until f is released. Storing the pointer makes the compiler keep s off stacks.
func hold[T any](f *frame, s []T) uintptr {
	if len(s) == 0 {
		return 0
	}
	p := unsafe.Pointer(&s[0])
	f.held = append(f.held, p)
	return uintptr(p)
}

// words returns n zero words in f, in place of those that it last returned.
func (f *frame) words(n int) []uintptr {
	if cap(f.list) < n {
		f.list = make([]uintptr, n)
	}
	clear(f.list[:n])
	return f.list[:n]
}

// pointerFromC converts the address of memory that the driver owns.
func pointerFromC(address uintptr) unsafe.Pointer {
	return *(*unsafe.Pointer)(unsafe.Pointer(&address))
}

// sliceFromC views an array that the driver owns.
func sliceFromC[T any](address, n uintptr) []T {
	return unsafe.Slice((*T)(pointerFromC(address)), n)
}

// stringFromC copies text that the driver owns. Address 0 gives "".
func stringFromC(address uintptr) string {
	var length uintptr
	for address != 0 && *(*byte)(pointerFromC(address + length)) != 0 {
		length++
	}
	return string(sliceFromC[byte](address, length))
}

// invoke calls fn with f.args. SyscallN would move a fresh slice to the heap.
func (f *frame) invoke(fn symbol) Result {
	if fn == 0 {
		return ErrNotSupported
	}
	r, _, _ := purego.SyscallN(uintptr(fn), f.args...)
	return Result(r)
}

func (f *frame) call(fn symbol, args ...uintptr) error {
	f.args = append(f.args[:0], args...)
	return f.invoke(fn).asError()
}

// call calls a function that takes no Go memory.
func call(fn symbol, args ...uintptr) error {
	f := newFrame()
	defer f.release()
	return f.call(fn, args...)
}

// poll calls a function that asks whether a stream or an event is done.
func poll(fn symbol, handle uintptr) (done bool, err error) {
	f := newFrame()
	defer f.release()
	f.args = append(f.args[:0], handle)
	r := f.invoke(fn)
	if r == ErrNotReady {
		return false, nil
	}
	return r == success, r.asError()
}

// get calls fn(&result, args...).
func get[T any](fn symbol, args ...uintptr) (T, error) {
	f := newFrame()
	defer f.release()
	var zero T
	result := local(f, zero)
	f.args = append(append(f.args[:0], addr(result)), args...)
	return output(result, f.invoke(fn).asError())
}

// ask calls fn(handle, &result).
func ask[T any](fn symbol, handle uintptr) (T, error) {
	f := newFrame()
	defer f.release()
	var zero T
	result := local(f, zero)
	return output(result, f.call(fn, handle, addr(result)))
}

// getPair calls fn(&first, &second).
func getPair[T any](fn symbol) ([2]T, error) {
	f := newFrame()
	defer f.release()
	pair := local(f, [2]T{})
	return output(pair, f.call(fn, addr(&pair[0]), addr(&pair[1])))
}

// output reads what a call wrote, which means nothing if the call failed.
func output[T any](result *T, err error) (T, error) {
	if err != nil {
		var zero T
		return zero, err
	}
	return *result, nil
}

// widen converts a C int.
func widen(n int32, err error) (int, error) { return int(n), err }
