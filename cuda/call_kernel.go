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
	node, err := ask[kernelNodeParams](d.cu.GraphKernelNodeGetParams, uintptr(n))
	switch {
	case err != nil:
		return dst, err
	case node.kernelParams != 0 && node.function != 0:
		return appendSeparate(dst, node.kernelParams, d.cu.FuncGetParamInfo, node.function)
	case node.kernelParams != 0:
		return appendSeparate(dst, node.kernelParams, d.cu.KernelGetParamInfo, node.kernel)
	case node.extra != 0:
		return appendPacked(dst, node.extra)
	}
	return dst, nil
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

// appendSeparate lays out arguments that were passed as an array of addresses,
// with zeros for padding. Layouts are not cached: other code may unload a
// module unseen, and the driver may then reuse its functions' handles.
func appendSeparate(dst []byte, addresses uintptr, paramInfo symbol, kernel uintptr) ([]byte, error) {
	f := newFrame()
	defer f.release()
	offset, size := local(f, 0), local(f, 0)
	base := len(dst)
	for i := uintptr(0); ; i++ {
		err := f.call(paramInfo, kernel, i, addr(offset), addr(size))
		if errors.Is(err, ErrInvalidValue) { // past the last: no call gives their number
			return dst, nil
		}
		if err != nil {
			return dst[:base], err
		}
		start := base + *offset
		if filled, end := len(dst), start+*size; end > filled {
			dst = slices.Grow(dst, end-filled)[:end]
			clear(dst[filled:])
		}
		copy(dst[start:], sliceFromC[byte](sliceFromC[uintptr](addresses, i+1)[i], uintptr(*size)))
	}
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
