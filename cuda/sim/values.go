package sim

import (
	"encoding/binary"

	"github.com/gpumem/gpumem/cuda"
)

const valueSize = 4

func (d *Driver) memoryOperation(method string, handle cuda.Stream, access Access, run func(*Kernel)) error {
	return doTo(d, method, d.streamInContext, handle, func(s *stream) error {
		// cuda.h does not allow managed memory here. A real GPU may report that only when a graph is launched.
		at, mapped := d.mappings.at(int64(access.address))
		if access.address%valueSize != 0 || mapped && at.value.kind == managed {
			return cuda.ErrInvalidValue
		}
		return d.transfer(s, &task{name: method, kind: cuda.NodeBatchMemOp, accesses: []Access{access}, run: run})
	})
}

// StreamWriteValue32 implements [cuda.Streams].
func (d *Driver) StreamWriteValue32(s cuda.Stream, p cuda.DevicePtr, value uint32) error {
	return d.memoryOperation("StreamWriteValue32", s, Write(p, valueSize), func(k *Kernel) {
		k.Write(p, binary.LittleEndian.AppendUint32(nil, value))
	})
}

// StreamWaitValue32 implements [cuda.Streams]. It never blocks: cuda.h warns of
// deadlock unless the write is also ordered before the wait in a way that CUDA
// sees, so a value that is missing by then is reported as a race.
func (d *Driver) StreamWaitValue32(s cuda.Stream, p cuda.DevicePtr, value uint32) error {
	return d.memoryOperation("StreamWaitValue32", s, Read(p, valueSize), func(k *Kernel) {
		if found := binary.LittleEndian.Uint32(k.Read(p, valueSize)); int32(found-value) < 0 {
			d.report(ErrRace, "%v waits for %d at %#x, but the work before it leaves %d", k.actor, value, uint64(p), found)
		}
	})
}
