package sim

import (
	"encoding/binary"
	"slices"

	"github.com/gpumem/gpumem/cuda"
)

// batchVersion is the first driver with MemcpyBatchAsync.
const batchVersion = 12080

// Batch holds the arguments of a call of MemcpyBatchAsync.
type Batch struct {
	Dsts, Srcs []cuda.DevicePtr
	Sizes      []int64
	Attrs      []cuda.CopyAttributes
	AttrsIdxs  []int64
	Stream     cuda.Stream
}

// LastBatch returns the arguments of the latest batch that was enqueued.
func (d *Driver) LastBatch() Batch {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.lastBatch
}

// checkRanges refuses, and reports, a copy or fill of memory that s cannot reach now.
func (d *Driver) checkRanges(s *stream, t *task) error {
	by := &actor{name: t.name, stream: s.handle, device: s.device, copies: t.kind == cuda.NodeMemcpy, enqueued: d.tick()}
	var few [4]piece
	for _, access := range t.accesses {
		if access.size == 0 {
			continue
		}
		if _, ok := d.translate(few[:0], &touch{access, by}); !ok {
			return cuda.ErrInvalidValue
		}
	}
	return nil
}

// transfer submits a copy or fill. An empty one does nothing.
func (d *Driver) transfer(s *stream, t *task) error {
	if err := d.checkRanges(s, t); err != nil || t.accesses[0].size == 0 {
		return err
	}
	return d.submit(s, t)
}

func copyTask(name string, dst, src cuda.DevicePtr, size int64) *task {
	return &task{
		name: name, kind: cuda.NodeMemcpy, accesses: []Access{Write(dst, size), Read(src, size)},
		run: func(k *Kernel) { k.Copy(dst, src, size) },
	}
}

// MemcpyAsync implements [cuda.Copies].
func (d *Driver) MemcpyAsync(dst, src cuda.DevicePtr, size int64, handle cuda.Stream) error {
	const method = "MemcpyAsync"
	return doTo(d, method, d.streamInContext, handle, func(s *stream) error {
		return d.transfer(s, copyTask(method, dst, src, size))
	})
}

// MemcpyPeerAsync implements [cuda.Copies].
func (d *Driver) MemcpyPeerAsync(dst cuda.DevicePtr, dstCtx cuda.Context, src cuda.DevicePtr, srcCtx cuda.Context, size int64, handle cuda.Stream) error {
	const method = "MemcpyPeerAsync"
	return doTo(d, method, d.streamInContext, handle, func(s *stream) error {
		if err := d.prepareUncaptured(s); err != nil {
			return err
		}
		for _, ctx := range []cuda.Context{dstCtx, srcCtx} {
			if _, err := d.context(ctx); err != nil {
				return err
			}
		}
		return d.transfer(s, copyTask(method, dst, src, size))
	})
}

// pageableStream resolves the stream of a copy of Go's memory. As package cuda
// does, it refuses a capturing one and leaves the capture valid.
func (d *Driver) pageableStream(handle cuda.Stream) (*stream, error) {
	s, err := d.streamInContext(handle)
	if err != nil {
		return nil, err
	}
	if err := d.prepare(s); err != nil || s.capture == nil {
		return s, err
	}
	return nil, cuda.ErrCaptureUnsupported
}

func (d *Driver) transferAndWait(s *stream, t *task) error {
	if err := d.transfer(s, t); err != nil || t.accesses[0].size == 0 {
		return err
	}
	return d.wait(s.point())
}

// MemcpyHtoDAsync implements [cuda.Copies]. It waits for the stream.
func (d *Driver) MemcpyHtoDAsync(dst cuda.DevicePtr, src []byte, handle cuda.Stream) error {
	const method = "MemcpyHtoDAsync"
	return doTo(d, method, d.pageableStream, handle, func(s *stream) error {
		access, runs := Write(dst, int64(len(src))), appendLiteral(nil, src)
		return d.transferAndWait(s, &task{
			name: method, kind: cuda.NodeMemcpy, accesses: []Access{access},
			run: func(k *Kernel) { k.store(access, runs) },
		})
	})
}

// MemcpyDtoHAsync implements [cuda.Copies]. It waits for the stream.
func (d *Driver) MemcpyDtoHAsync(dst []byte, src cuda.DevicePtr, handle cuda.Stream) error {
	const method = "MemcpyDtoHAsync"
	return doTo(d, method, d.pageableStream, handle, func(s *stream) error {
		var runs []Run
		size := int64(len(dst))
		err := d.transferAndWait(s, &task{
			name: method, kind: cuda.NodeMemcpy, accesses: []Access{Read(src, size)},
			run: func(k *Kernel) { runs = k.Runs(src, size) },
		})
		flatten(dst, runs)
		return err
	})
}

func (b Batch) valid() bool {
	count := len(b.Dsts)
	if count == 0 || len(b.Srcs) != count || len(b.Sizes) != count || slices.Min(b.Sizes) <= 0 ||
		len(b.Attrs) == 0 || len(b.AttrsIdxs) != len(b.Attrs) || b.AttrsIdxs[0] != 0 {
		return false
	}
	for k, first := range b.AttrsIdxs {
		order := b.Attrs[k].SourceOrder
		if first >= int64(count) || k > 0 && first <= b.AttrsIdxs[k-1] || order < cuda.SourceInStreamOrder || order > cuda.SourceAnyTime {
			return false
		}
	}
	return true
}

// MemcpyBatchAsync implements [cuda.Copies]. The copies of a batch have no
// order, so they race if one writes what another touches.
func (d *Driver) MemcpyBatchAsync(dsts, srcs []cuda.DevicePtr, sizes []int64, attrs []cuda.CopyAttributes, attrsIdxs []int64, handle cuda.Stream) error {
	const method = "MemcpyBatchAsync"
	return doTo(d, method, d.streamInContext, handle, func(s *stream) error {
		b := Batch{slices.Clone(dsts), slices.Clone(srcs), slices.Clone(sizes), slices.Clone(attrs), slices.Clone(attrsIdxs), handle}
		switch {
		case d.config.Version < batchVersion:
			return cuda.ErrNotSupported
		case s == s.device.legacy || !b.valid():
			return cuda.ErrInvalidValue
		case s.capture != nil:
			return cuda.ErrCaptureUnsupported // and the capture stays valid
		}
		steps := make([]step, len(dsts))
		for i := range steps {
			steps[i].task = copyTask(method, dsts[i], srcs[i], sizes[i])
			if err := d.checkRanges(s, steps[i].task); err != nil {
				return err
			}
		}
		if err := d.prepare(s); err != nil {
			return err
		}
		d.lastBatch = b
		d.placeBatch(s, b, steps)
		d.push(s, steps)
		return nil
	})
}

// placeBatch gives each copy its actor, as its attributes say.
func (d *Driver) placeBatch(s *stream, b Batch, steps []step) {
	now, k := d.tick(), 0
	for i := range steps {
		if k+1 < len(b.Attrs) && b.AttrsIdxs[k+1] == int64(i) {
			k++
		}
		st := &steps[i]
		st.by = s.newActor(st.task, s.lane, s.clock, now)
		st.by.part = i + 1
		order := b.Attrs[k].SourceOrder
		if order == cuda.SourceInStreamOrder {
			continue
		}
		reader, write := *st.by, st.accesses[0]
		reader.early = true
		read := func() []Run { return (&Kernel{driver: d, actor: &reader}).Runs(b.Srcs[i], b.Sizes[i]) }
		if order == cuda.SourceDuringCall {
			reader.epoch = &epoch{seen: d.tick()}
			runs := read()
			read, st.accesses = func() []Run { return runs }, st.accesses[:1]
		}
		st.run = func(k *Kernel) { k.store(write, read()) }
	}
}

func (d *Driver) memset(method string, dst cuda.DevicePtr, value []byte, count int64, handle cuda.Stream) error {
	return doTo(d, method, d.streamInContext, handle, func(s *stream) error {
		width := int64(len(value))
		if int64(dst)%width != 0 || count < 0 || count > highestAddress {
			return cuda.ErrInvalidValue
		}
		access := Write(dst, count*width)
		return d.transfer(s, &task{
			name: method, kind: cuda.NodeMemset, accesses: []Access{access},
			run: func(k *Kernel) { k.store(access, []Run{{Size: access.size, pattern: value}}) },
		})
	})
}

// MemsetD8Async implements [cuda.Copies].
func (d *Driver) MemsetD8Async(dst cuda.DevicePtr, value uint8, count int64, s cuda.Stream) error {
	return d.memset("MemsetD8Async", dst, []byte{value}, count, s)
}

// MemsetD16Async implements [cuda.Copies].
func (d *Driver) MemsetD16Async(dst cuda.DevicePtr, value uint16, count int64, s cuda.Stream) error {
	return d.memset("MemsetD16Async", dst, binary.LittleEndian.AppendUint16(nil, value), count, s)
}

// MemsetD32Async implements [cuda.Copies].
func (d *Driver) MemsetD32Async(dst cuda.DevicePtr, value uint32, count int64, s cuda.Stream) error {
	return d.memset("MemsetD32Async", dst, binary.LittleEndian.AppendUint32(nil, value), count, s)
}
