package sim

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/cuda"
)

// maxBlockThreads is the largest block that a GPU launches.
const maxBlockThreads = 1024

type kernelCode struct {
	name       string
	paramSizes []int
	body       func(*Kernel)
}

type module struct {
	device    *device
	functions map[string]cuda.Function
}

type function struct {
	*kernelCode
	device *device
}

// builtInKernels returns Go versions of gpumem's own kernels. The kernels' PTX source says what they do.
func builtInKernels() map[string]*kernelCode {
	const copyName, sumName = "gpumem_copy_list", "gpumem_checksum"
	return map[string]*kernelCode{copyName: {copyName, []int{8, 8}, copyList}, sumName: {sumName, []int{8, 8}, checksum}}
}

func copyList(k *Kernel) {
	const entrySize = 24
	for entry := range slices.Chunk(k.Read(k.Ptr(0), int64(k.Arg(1))*entrySize), entrySize) {
		word := func(i int) uint64 { return binary.LittleEndian.Uint64(entry[8*i:]) }
		k.Copy(cuda.DevicePtr(word(0)), cuda.DevicePtr(word(1)), int64(word(2)))
	}
}

func checksum(k *Kernel) {
	const entrySize = 16
	list := k.Read(k.Ptr(0), int64(k.Arg(1))*entrySize)
	for entry := range slices.Chunk(list, entrySize) {
		at, sum := binary.LittleEndian.Uint64(entry), uint64(0)
		data := k.Read(cuda.DevicePtr(at), int64(binary.LittleEndian.Uint64(entry[8:])))
		for ; len(data) >= 8; data, at = data[8:], at+8 {
			x := binary.LittleEndian.Uint64(data) + at*0x9e3779b97f4a7c15
			x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
			x = (x ^ x>>27) * 0x94d049bb133111eb
			sum += x ^ x>>31
		}
		binary.LittleEndian.PutUint64(entry[8:], sum)
	}
	k.Write(k.Ptr(0), list)
}

// Register makes body the kernel of that name in every module. Each parameter
// is 1, 2, 4 or 8 bytes, or Register panics. The body runs once a launch, for
// the whole grid, with the driver locked: it must not call the Driver.
func (d *Driver) Register(name string, paramSizes []int, body func(*Kernel)) {
	for _, size := range paramSizes {
		if size != 1 && size != 2 && size != 4 && size != 8 {
			panic(fmt.Sprintf("sim: kernel %q has a parameter of %d bytes", name, size))
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.kernels[name] = &kernelCode{name, slices.Clone(paramSizes), body}
}

func (d *Driver) launch(s *stream, code *kernelCode, args []uint64) error {
	if len(args) != len(code.paramSizes) {
		return cuda.ErrInvalidValue
	}
	args = slices.Clone(args)
	params := make([]byte, 0, 8*len(args))
	for i, size := range code.paramSizes {
		args[i] &= 1<<(8*size) - 1
		offset := int(roundUp(int64(len(params)), int64(size)))
		params = binary.LittleEndian.AppendUint64(params[:offset], args[i])[:offset+size]
	}
	return d.submitKernel(s, &task{name: "kernel " + code.name, function: code.name, kind: cuda.NodeKernel, params: params, run: func(k *Kernel) {
		k.args = args
		code.body(k)
	}})
}

// onStream runs body under the lock, without making a driver call.
func (d *Driver) onStream(handle cuda.Stream, body func(*stream) error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	s, err := d.stream(handle)
	if err != nil {
		return err
	}
	return body(s)
}

// Launch launches or captures a registered kernel, with no need for a module.
func (d *Driver) Launch(s cuda.Stream, name string, args ...uint64) error {
	return d.onStream(s, func(s *stream) error {
		code, err := lookUp(d.kernels, name, cuda.ErrNotFound)
		if err != nil {
			return err
		}
		return d.launch(s, code, args)
	})
}

// Enqueue launches or captures a kernel that makes the given accesses and
// changes no byte. Their addresses are its parameters.
func (d *Driver) Enqueue(s cuda.Stream, accesses ...Access) error {
	return d.enqueue(s, declaredTask("declared work", cuda.NodeKernel, accesses))
}

// EnqueueNamed is [Driver.Enqueue] for a kernel whose function has a name.
func (d *Driver) EnqueueNamed(s cuda.Stream, name string, accesses ...Access) error {
	t := declaredTask("kernel "+name, cuda.NodeKernel, accesses)
	t.function = name
	return d.enqueue(s, t)
}

func declaredTask(name string, kind cuda.NodeType, accesses []Access) *task {
	t := &task{name: name, kind: kind, accesses: slices.Clone(accesses)}
	t.run = func(k *Kernel) { k.Declare(t.accesses...) }
	return t
}

func (d *Driver) enqueue(s cuda.Stream, t *task) error {
	for _, access := range t.accesses {
		t.params = binary.LittleEndian.AppendUint64(t.params, uint64(access.address))
	}
	return d.onStream(s, func(s *stream) error { return d.submitKernel(s, t) })
}

func (d *Driver) module(handle cuda.Module) (*module, error) {
	if _, err := d.current(threadID()); err != nil {
		return nil, err
	}
	return lookUp(d.modules, handle, cuda.ErrInvalidHandle)
}

// ModuleLoadData implements [cuda.Kernels]. It ignores the image.
func (d *Driver) ModuleLoadData([]byte) (cuda.Module, error) {
	return getFrom(d, "ModuleLoadData", d.current, threadID(), func(dev *device) (cuda.Module, error) {
		handle := cuda.Module(d.newHandle())
		d.modules[handle] = &module{dev, map[string]cuda.Function{}}
		return handle, nil
	})
}

// ModuleUnload implements [cuda.Kernels].
func (d *Driver) ModuleUnload(handle cuda.Module) error {
	return doTo(d, "ModuleUnload", d.module, handle, func(m *module) error {
		for _, f := range m.functions {
			delete(d.functions, f)
		}
		delete(d.modules, handle)
		return nil
	})
}

// ModuleGetFunction implements [cuda.Kernels]. It finds what [Driver.Register] named.
func (d *Driver) ModuleGetFunction(handle cuda.Module, name string) (cuda.Function, error) {
	return getFrom(d, "ModuleGetFunction", d.module, handle, func(m *module) (cuda.Function, error) {
		code, err := lookUp(d.kernels, name, cuda.ErrNotFound)
		if err == nil && m.functions[name] == 0 {
			f := cuda.Function(d.newHandle())
			m.functions[name], d.functions[f] = f, function{code, m.device}
		}
		return m.functions[name], err
	})
}

// LaunchKernel implements [cuda.Kernels].
func (d *Driver) LaunchKernel(f cuda.Function, shape cuda.LaunchShape, handle cuda.Stream, args ...uint64) error {
	return doTo(d, "LaunchKernel", d.streamInContext, handle, func(s *stream) error {
		loaded := d.functions[f]
		if loaded.device != s.device {
			return cuda.ErrInvalidHandle
		}
		threads := uint64(1)
		for _, n := range shape.Block {
			if threads *= uint64(max(n, 1)); threads > maxBlockThreads {
				return cuda.ErrInvalidValue
			}
		}
		return d.launch(s, loaded.kernelCode, args)
	})
}
