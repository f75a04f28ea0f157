package trace

import (
	"bytes"
	_ "embed"
	"encoding/binary"
	"errors"
	"fmt"
	"unsafe"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

// ErrCorrupted is the error of a verified replay in which a buffer's bytes changed,
// or in which the simulated device saw a race or a bad access.
var ErrCorrupted = errors.New("verification failed")

//go:embed verify.ptx
var verifyPTX []byte

const (
	kernelName = "find_unmarked"
	wordBytes  = 4
)

// simulator is the part of [sim.Driver] that stands in for kernels.
type simulator interface {
	Register(name string, paramSizes []int, body func(*sim.Kernel))
	Err() error
}

// verifier fills each buffer with the number of the line that allocated it, and
// checks it in stream order. The host never waits, so a check sees what a kernel
// would. A nil verifier checks nothing.
type verifier struct {
	driver  cuda.Driver
	streams []alloc.Stream
	marks   []mark // by slot
	origins map[graph]alloc.Stream

	module cuda.Module
	kernel cuda.Function
	report unsafe.Pointer // a pinned word: 0, or the mark of a damaged buffer
}

type mark struct {
	line     uint32
	stream   uint16
	captured bool
	// transient is set for an output of lent work, which the next launch may rightly overwrite.
	transient bool
}

func (v *verifier) load() error {
	if simulated, ok := v.driver.(simulator); ok {
		simulated.Register(kernelName, []int{8, 8, 4, 8}, findUnmarked)
	}
	return v.streams[0].Do(func(cuda.Stream) (err error) {
		if v.report, err = v.driver.MemHostAlloc(wordBytes); err != nil {
			return err
		}
		*(*uint32)(v.report) = 0
		if v.module, err = v.driver.ModuleLoadData(verifyPTX); err != nil {
			return err
		}
		v.kernel, err = v.driver.ModuleGetFunction(v.module, kernelName)
		return err
	})
}

func (v *verifier) unload() error {
	return v.streams[0].Do(func(cuda.Stream) (err error) {
		if v.module != 0 {
			err = v.driver.ModuleUnload(v.module)
		}
		if v.report != nil {
			err = errors.Join(err, v.driver.MemFreeHost(v.report))
		}
		return err
	})
}

// findUnmarked is the kernel of verify.ptx for the simulated device.
func findUnmarked(k *sim.Kernel) {
	word, offset := binary.LittleEndian.AppendUint32(nil, uint32(k.Arg(2))), int64(0)
	for _, run := range k.Runs(k.Ptr(0), int64(k.Arg(1))*wordBytes) {
		// Both patterns repeat within this many bytes.
		found := make([]byte, min(run.Size, run.Period()*wordBytes))
		run.CopyTo(found, 0)
		if !bytes.HasPrefix(bytes.Repeat(word, len(found)/wordBytes+2)[offset%wordBytes:], found) {
			k.Write(k.Ptr(3), word)
			return
		}
		offset += run.Size
	}
}

// onWords queues work on all of b. Buffers are aligned, so the rest of a last word
// belongs to no other.
func (v *verifier) onWords(stream uint16, b alloc.Buffer, work func(cuda.Stream, cuda.DevicePtr, int64) error) error {
	if b.Size() == 0 {
		return nil
	}
	s := v.streams[stream]
	p, err := b.On(s)
	if err != nil {
		return err
	}
	return s.Do(func(raw cuda.Stream) error { return work(raw, p, (b.Size()+wordBytes-1)/wordBytes) })
}

func (v *verifier) allocated(o op, b alloc.Buffer, line uint32) error {
	if v == nil {
		return nil
	}
	captured, err := v.streams[o.stream].Capturing()
	if err != nil {
		return err
	}
	v.marks[o.object] = mark{line: line, stream: o.stream, captured: captured}
	return v.onWords(o.stream, b, func(raw cuda.Stream, p cuda.DevicePtr, words int64) error {
		return v.driver.MemsetD32Async(p, line, words, raw)
	})
}

func (v *verifier) check(stream uint16, b alloc.Buffer, m mark) error {
	const threads, maxBlocks = 256, 8192
	return v.onWords(stream, b, func(raw cuda.Stream, p cuda.DevicePtr, words int64) error {
		shape := cuda.LaunchShape{Grid: [3]uint32{uint32(min(words/threads+1, maxBlocks))}, Block: [3]uint32{threads}}
		return v.driver.LaunchKernel(v.kernel, shape, raw, uint64(p), uint64(words), uint64(m.line), uint64(uintptr(v.report)))
	})
}

func (v *verifier) freeing(slot uint32, b alloc.Buffer) error {
	if v == nil || v.marks[slot].transient {
		return nil
	}
	return v.check(v.marks[slot].stream, b, v.marks[slot])
}

// transient checks an output at the end of its lent work, since its free may come too late.
func (v *verifier) transient(slot uint32, b alloc.Buffer) error {
	err := v.freeing(slot, b)
	if v != nil {
		v.marks[slot].transient = true
	}
	return err
}

// used checks b on another stream, after the work that marked it. It leaves
// out captures, which that wait would fork, and outputs, which launches rewrite.
func (v *verifier) used(o op, b alloc.Buffer) error {
	if v == nil || v.marks[o.object].captured || v.marks[o.object].transient {
		return nil
	}
	m := v.marks[o.object]
	for _, stream := range [...]uint16{m.stream, o.stream} {
		if capturing, err := v.streams[stream].Capturing(); capturing || err != nil {
			return err
		}
	}
	if err := follow(v.streams[o.stream], v.streams[m.stream]); err != nil {
		return err
	}
	return v.check(o.stream, b, m)
}

// captured runs a new graph's marks and checks.
func (v *verifier) captured(g graph, origin alloc.Stream) error {
	if v == nil {
		return nil
	}
	v.origins[g] = origin
	return g.Launch(origin)
}

// launch launches g on s. A graph's outputs are checked on the stream that captured
// it, and a trace need not order the two, so a verifier orders the launch with that stream.
func (v *verifier) launch(g graph, s alloc.Stream) error {
	if v == nil {
		return g.Launch(s)
	}
	if _, announced := g.(*announcedGraph); announced {
		return errors.New("cannot verify a launch of an announced graph, which may rightly overwrite the buffers of later ones")
	}
	origin := v.origins[g]
	if capturing, err := origin.Capturing(); capturing || err != nil {
		return errors.Join(err, errors.New("cannot verify a launch while the stream that captured its graph is capturing"))
	}
	if err := follow(s, origin); err != nil {
		return err
	}
	if err := g.Launch(s); err != nil {
		return err
	}
	return follow(origin, s)
}

// verdict reports what the checks found. Their work must have finished.
func (v *verifier) verdict() error {
	if v == nil {
		return nil
	}
	clear(v.origins)
	if line := *(*uint32)(v.report); line != 0 {
		return &LineError{Line: int(line), Err: fmt.Errorf("%w: this buffer was overwritten while it was live", ErrCorrupted)}
	}
	if simulated, ok := v.driver.(simulator); ok && simulated.Err() != nil {
		return fmt.Errorf("%w: %w", ErrCorrupted, simulated.Err())
	}
	return nil
}
