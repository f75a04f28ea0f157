package transfer

import (
	"cmp"
	"context"

	"github.com/gpumem/gpumem/alloc"
)

// Upload queues a copy of a Go slice to dst, which has the same size in bytes. T
// holds no pointers. dst gets the values as they are now: the slice is yours again
// on return.
//
// The bytes go through pinned memory, of which each stream's unfinished copies
// hold at most 64 MiB. Upload waits for the stream only to stay within that. If
// ctx ends meanwhile, a part of dst may be written.
func Upload[M Memory, T any](ctx context.Context, s alloc.Stream, dst M, src []T) (alloc.Event, error) {
	bytes, err := bytesOf(src)
	if err = cmp.Or(err, sameSize(dst.Size(), int64(len(bytes))), writable(dst)); err != nil {
		return alloc.Event{}, err
	}
	r := relay{stream: s, slice: bytes, group: func(slot alloc.Pinned, at, size int64) Group {
		return Parts(dst, slot, []Span{{Dst: at, Size: size}})
	}}
	target, _ := memoryOf(dst)
	return r.stage(ctx, alloc.Buffer(target), (*worker).upload)
}

// Download copies src, after the stream's work so far, to a Go slice of the same
// size in bytes. T holds no pointers. The copy is complete on return. If ctx ends
// first, a part of dst may have been written, but none is written afterwards.
func Download[M Memory, T any](ctx context.Context, s alloc.Stream, dst []T, src M) error {
	bytes, err := bytesOf(dst)
	if err = cmp.Or(err, sameSize(int64(len(bytes)), src.Size())); err != nil {
		return err
	}
	r := relay{stream: s, slice: bytes, group: func(slot alloc.Pinned, at, size int64) Group {
		return Parts(slot, src, []Span{{Src: at, Size: size}})
	}}
	source, _ := memoryOf(src)
	_, err = r.stage(ctx, alloc.Buffer(source), (*worker).download)
	return err
}

// stage runs the relay between its slice and b, within the stream's staging limit.
func (r *relay) stage(ctx context.Context, b alloc.Buffer, work func(*worker, context.Context) error) (alloc.Event, error) {
	s := r.stream
	if err := cmp.Or(running(s, ErrSliceInCapture), context.Cause(ctx)); err != nil {
		return alloc.Event{}, err
	}
	_, useErr := b.On(s)
	st, err := stateOf(s)
	if err = cmp.Or(useErr, err); err != nil {
		return alloc.Event{}, err
	}
	charge := min(max(b.Size(), leastCharge), stagingLimit)
	if err := st.backlogs.makeRoom(ctx, s.ID(), charge); err != nil {
		return alloc.Event{}, err
	}
	err = r.run(ctx, work)
	// Even a call that failed or was cancelled may have left copies queued.
	done, recordErr := s.Record()
	st.backlogs.add(s.ID(), staging{done, charge})
	if err = cmp.Or(err, recordErr); err != nil {
		return alloc.Event{}, err
	}
	return done, nil
}
