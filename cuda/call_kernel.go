package cuda

import (
	"errors"
	"slices"
	"strings"
	"unsafe"
)

func (d *driver) ModuleLoadData(image []byte) (Module, error) {
	f := newFrame()
	defer f.release()
	// PTX ends with a NUL, which does a cubin no harm.
	return get[Module](d.cu.ModuleLoadData, hold(f, append(slices.Clip(image), 0)))
}

func (d *driver) ModuleUnload(m Module) error { return call(d.cu.ModuleUnload, uintptr(m)) }

func (d *driver) ModuleGetFunction(m Module, name string) (Function, error) {
	if strings.ContainsRune(name, 0) {
		return 0, ErrInvalidValue
	}
	f := newFrame()
	defer f.release()
	return get[Function](d.cu.ModuleGetFunction, uintptr(m), hold(f, append([]byte(name), 0)))
}

func (d *driver) LaunchKernel(fn Function, shape LaunchShape, s Stream, args ...uint64) error {
	f := newFrame()
	defer f.release()
	// The driver takes the address of each argument. A narrow one starts where
	// its word does, as every supported machine is little-endian.
	list := f.words(2 * len(args))
	addresses, values := list[:len(args)], list[len(args):]
	for i, arg := range args {
		addresses[i], values[i] = addr(&values[i]), uintptr(arg)
	}
	dim := func(n uint32) uintptr { return uintptr(max(n, 1)) }
	return f.call(d.cu.LaunchKernel, uintptr(fn),
		dim(shape.Grid[0]), dim(shape.Grid[1]), dim(shape.Grid[2]),
		dim(shape.Block[0]), dim(shape.Block[1]), dim(shape.Block[2]),
		uintptr(shape.SharedBytes), uintptr(s), hold(f, addresses), 0)
}

func (d *driver) GraphKernelNodeGetParams(n GraphNode, dst []byte) ([]byte, error) {
	dst, _, err := d.appendArguments(dst, n, nil)
	return dst, err
}

// ArgumentReader reads the arguments of many kernel nodes. Finding a kernel's layout takes one driver call for
// each parameter, and a graph runs the same few kernels many times, so the reader caches each kernel's layout.
//
// Use a new zero ArgumentReader for each graph. A module that no graph needs may be unloaded, and the driver
// may then give its kernels' handles to other kernels.
type ArgumentReader struct{ known layouts }

type layouts map[kernelKey][]parameter

// A kernelKey is a CUfunction or a CUkernel, with the call that describes its parameters.
type kernelKey struct {
	paramInfo symbol
	handle    uintptr
}

type parameter struct{ offset, size int }

// Read is like [Graphs.GraphKernelNodeGetParams]. It also reports whether an earlier Read has seen the node's
// kernel.
func (r *ArgumentReader) Read(graphs Graphs, n GraphNode, dst []byte) (_ []byte, seen bool, err error) {
	d, loaded := graphs.(*driver)
	if !loaded {
		dst, err = graphs.GraphKernelNodeGetParams(n, dst)
		return dst, false, err
	}
	if r.known == nil {
		r.known = layouts{}
	}
	return d.appendArguments(dst, n, r.known)
}

// appendArguments appends a kernel node's arguments to dst. known is a cache of layouts, or nil for no caching.
func (d *driver) appendArguments(dst []byte, n GraphNode, known layouts) (_ []byte, seen bool, err error) {
	node, err := ask[kernelNodeParams](d.cu.GraphKernelNodeGetParams, uintptr(n))
	switch {
	case err != nil:
		return dst, false, err
	case node.kernelParams != 0 && node.function != 0:
		return appendSeparate(dst, node.kernelParams, kernelKey{d.cu.FuncGetParamInfo, node.function}, known)
	case node.kernelParams != 0:
		return appendSeparate(dst, node.kernelParams, kernelKey{d.cu.KernelGetParamInfo, node.kernel}, known)
	case node.extra != 0:
		dst, err = appendPacked(dst, node.extra)
	}
	return dst, false, err
}

func (d *driver) GraphKernelNodeGetName(n GraphNode) (string, error) {
	node, err := ask[kernelNodeParams](d.cu.GraphKernelNodeGetParams, uintptr(n))
	if err != nil {
		return "", err
	}
	getName, handle := d.cu.FuncGetName, node.function
	if handle == 0 {
		getName, handle = d.cu.KernelGetName, node.kernel
	}
	name, err := get[uintptr](getName, handle)
	return stringFromC(name), err
}

func (d *driver) GraphKernelNodeGetPriority(n GraphNode) (int, error) {
	f := newFrame()
	defer f.release()
	value := local(f, kernelNodeAttribute{})
	return widen(output(&value.priority, f.call(d.cu.GraphKernelNodeGetAttribute, uintptr(n), attributePriority, addr(value))))
}

func (k kernelKey) appendLayout(layout []parameter) ([]parameter, error) {
	f := newFrame()
	defer f.release()
	for next := local(f, parameter{}); ; layout = append(layout, *next) {
		err := f.call(k.paramInfo, k.handle, uintptr(len(layout)), addr(&next.offset), addr(&next.size))
		if errors.Is(err, ErrInvalidValue) { // past the last parameter; no call gives their count
			return layout, nil
		}
		if err != nil {
			return nil, err
		}
	}
}

// appendSeparate lays out arguments that were passed as an array of addresses,
// with zeros for padding.
func appendSeparate(dst []byte, addresses uintptr, kernel kernelKey, known layouts) (_ []byte, seen bool, err error) {
	layout, seen := known[kernel]
	if !seen {
		if layout, err = kernel.appendLayout(make([]parameter, 0, 64)); err != nil {
			return dst, false, err
		}
		if known != nil {
			known[kernel] = append([]parameter(nil), layout...) // a copy, so that layout can stay on the stack
		}
	}
	base := len(dst)
	for i, from := range sliceFromC[uintptr](addresses, uintptr(len(layout))) {
		start := base + layout[i].offset
		if filled, end := len(dst), start+layout[i].size; end > filled {
			dst = slices.Grow(dst, end-filled)[:end]
			clear(dst[filled:])
		}
		copy(dst[start:], sliceFromC[byte](from, uintptr(layout[i].size)))
	}
	return dst, seen, nil
}

// appendPacked appends arguments that were passed as one buffer, which a list
// of keys and values describes in any order.
func appendPacked(dst []byte, extra uintptr) ([]byte, error) {
	var buffer, sizeAddress uintptr
	entry := extra
	for ; sliceFromC[uintptr](entry, 1)[0] != extraEnd; entry += 2 * unsafe.Sizeof(entry) {
		switch pair := sliceFromC[uintptr](entry, 2); pair[0] {
		case extraBufferPointer:
			buffer = pair[1]
		case extraBufferSize:
			sizeAddress = pair[1]
		}
	}
	if entry == extra {
		return dst, nil
	}
	if sizeAddress != 0 {
		if size := sliceFromC[uintptr](sizeAddress, 1)[0]; buffer != 0 || size == 0 {
			return append(dst, sliceFromC[byte](buffer, size)...), nil
		}
	}
	// To report no arguments would hide the buffers that the kernel uses.
	return dst, ErrNotSupported
}
