package transfer_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/transfer"
)

const modelBytes = 40_000

// A side is a buffer of either kind, and the bytes that it should hold.
type side struct {
	memory any
	want   []byte
}

func (dst *side) parts(src *side, spans []transfer.Span) transfer.Group {
	if pinned, ok := dst.memory.(alloc.Pinned); ok {
		return partsTo(pinned, src, spans)
	}
	return partsTo(dst.memory.(alloc.Buffer), src, spans)
}

func partsTo[M transfer.Memory](dst M, src *side, spans []transfer.Span) transfer.Group {
	if pinned, ok := src.memory.(alloc.Pinned); ok {
		return transfer.Parts(dst, pinned, spans)
	}
	return transfer.Parts(dst, src.memory.(alloc.Buffer), spans)
}

type modelCopy struct {
	dst, src *side
	transfer.Span
}

// clashes reports whether a writes a byte that b reads or, unless they are one copy, writes.
func (a *modelCopy) clashes(b *modelCopy) bool {
	meets := func(s *side, at int64) bool { return a.dst == s && max(a.Dst, at) < min(a.Dst+a.Size, at+b.Size) }
	return meets(b.src, b.Src) || a != b && meets(b.dst, b.Dst)
}

// randomBatch returns copies that are sound, or so but for one.
func randomBatch(random *rand.Rand, sides []*side) (copies []*modelCopy, sound bool) {
	sound = true
	careless, longest, align := random.IntN(3) == 0, int64(1)<<random.IntN(15), int64(1)<<random.IntN(6)
	offset := func(size int64) int64 { return random.Int64N(modelBytes-size+1) / align * align }
	dsts, srcs, unit := sides, sides, int64(1)
	if random.IntN(2) == 0 { // whole blocks, one way
		order := random.Perm(len(sides))
		dsts, srcs, unit = sides[order[0]:][:1], sides[order[1]:][:1], align
	}
	for range 1 << random.IntN(9) {
		size := random.Int64N(longest+1) / unit * unit
		c := &modelCopy{dsts[random.IntN(len(dsts))], srcs[random.IntN(len(srcs))], transfer.Span{Dst: offset(size), Src: offset(size), Size: size}}
		if len(copies) > 0 && random.IntN(3) == 0 { // a neighbour, to within a unit
			last := copies[len(copies)-1]
			next := func(at int64) int64 { return min(max(at+last.Size-random.Int64N(4)/3*unit, 0), modelBytes-size) }
			c.dst, c.src, c.Dst, c.Src = last.dst, last.src, next(last.Dst), next(last.Src)
		}
		if c.clashes(c) || slices.ContainsFunc(copies, func(o *modelCopy) bool { return c.clashes(o) || o.clashes(c) }) {
			if !careless || !sound {
				continue
			}
			sound = false
		}
		copies = append(copies, c)
	}
	return copies, sound
}

func (r *rig) randomStep(random *rand.Rand, sides []*side) {
	s := sides[random.IntN(2)] // on the device
	at := random.Int64N(modelBytes)
	size := random.Int64N(modelBytes-at) / 6 * 6
	view, want := must(s.memory.(alloc.Buffer).Slice(at, size)), s.want[at:at+size]
	switch random.IntN(8) {
	case 0:
		copy(want, noise(size, byte(at)))
		r.queued(transfer.Upload(r.ctx, r.s, view, want))
	case 1:
		got := zeros(size)
		r.Must(transfer.Download(r.ctx, r.s, got, view))
		r.equal("a download", got, want)
	case 2:
		value := [6]byte{byte(at), 1, byte(at), 1, byte(at), byte(random.IntN(2))}
		copy(want, bytes.Repeat(value[:], int(size/6)))
		r.queued(transfer.Fill(r.s, view, value))
	default:
		copies, sound := randomBatch(random, sides)
		var groups []transfer.Group
		for _, c := range copies {
			spans := []transfer.Span{c.Span}
			if groups = append(groups, c.dst.parts(c.src, spans)); sound {
				apply(c.dst.want, c.src.want, spans)
			}
		}
		done, err := methods[random.IntN(len(methods))].Batch(r.s, groups...)
		if sound {
			r.Must(err)
		} else {
			r.refused("an unsound batch", transfer.ErrOverlap)(done, err)
		}
	}
}

func (r *rig) followModel(seed uint64, rounds int) {
	var sides []*side
	for i := range byte(4) {
		s := &side{want: noise(modelBytes, i)}
		if sides = append(sides, s); i < 2 {
			s.memory = r.device(s.want)
		} else {
			s.memory = r.pinned(s.want)
		}
	}
	random := rand.New(rand.NewPCG(seed, 0))
	for round := range rounds {
		for range 1 + random.IntN(6) {
			r.randomStep(random, sides)
		}
		for i, s := range sides {
			r.holds(fmt.Sprintf("seed %d, round %d, buffer %d", seed, round, i), s.memory, s.want)
		}
	}
}

func TestAgainstAModel(t *testing.T) {
	for seed, config := range []sim.Config{{}, {Lazy: true}, {Lazy: true, Version: 12040, NoVirtualMemory: true}, {HostPointerForRegisteredMem: true}} {
		t.Run(fmt.Sprint("sim", seed), func(t *testing.T) { simRig(t, config).followModel(uint64(seed), 60) })
	}
	t.Run("gpu", func(t *testing.T) { gpuRig(t).followModel(9, 400) })
}

// Whichever driver call fails, the error is reported or the bytes are right, and
// the fixtures find no leak or race.
func TestEveryDriverCallCanFail(t *testing.T) {
	const size = 64 * KiB
	data, spans := noise(size, 1), scattered(16, size/16, size)
	want := apply(zeros(size), data, spans)
	for nth, injected := 1, true; injected; nth++ {
		injected = false // ends the loop if -run leaves the subtest out
		t.Run(fmt.Sprint(nth), func(t *testing.T) {
			r := simRig(t, sim.Config{Lazy: true})
			other := r.Lease()
			x, y, z, got := r.device(zeros(size)), r.device(zeros(size)), r.device(zeros(size)), zeros(size)
			all := func() (err error) {
				for _, step := range []func() (alloc.Event, error){
					func() (alloc.Event, error) { return transfer.Fill(r.s, y, 1.5) },
					func() (alloc.Event, error) { return transfer.Upload(r.ctx, r.s, x, data) },
					func() (alloc.Event, error) { return transfer.Batch(r.s, transfer.Parts(y, x, spans)) },
					func() (alloc.Event, error) { return transfer.CopyPeer(other, z, r.s, y) },
				} {
					if _, err := step(); err != nil {
						return err
					}
				}
				return transfer.Download(r.ctx, r.s, got, z)
			}
			r.Device.Sim.Fail(sim.Failure{Nth: nth})
			err := all()
			injected = r.Device.Sim.Injected() > 0
			r.Device.Sim.Heal()
			if err != nil {
				r.refused("the failed call", cuda.ErrUnknown)(alloc.Event{}, err)
				r.Must(all())
			}
			r.equal("the result", got, want)
		})
	}
}
