//go:build linux

package service

import (
	"errors"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

func TestGraphsOfAPoolShareMemory(t *testing.T) {
	r := newRig(t)
	on, pool := r.stream(0, Announced), must(r.OpenPool(0, "pool", GraphPool))
	for size := range int64(8) {
		_, exec := r.capture(on, pool, func() { r.ok(r.Free(r.written(on, (size+1)*16*mib, pool), 0)) })
		r.ok(r.Trim(0, nil, 0))
		r.launch(exec, Stream{})
	}
	if got := r.stats().Reserved; got > 136*mib {
		t.Errorf("%d bytes are reserved", got)
	}
}

// The launches and the reads of the output are on a stream that the service never hears of.
func TestClosedPoolWaitsForUnknownStreams(t *testing.T) {
	for _, flags := range []StreamFlags{Announced, Fleeting} {
		r := newRig(t)
		r.ok(r.SetLimit(0, 64*mib))
		on, unknown, pool := r.stream(0, flags), r.stream(0, 0), must(r.OpenPool(0, "pool", GraphPool))
		var output cuda.DevicePtr
		_, exec := r.capture(on, pool, func() {
			output = r.written(on, 32*mib, 0)
			r.ok(r.Free(r.written(on, 32*mib, pool), 0))
		})
		if flags == Fleeting {
			r.destroy(on)
		}
		r.launch(exec, unknown)
		r.ok(r.ClosePool(pool))
		r.ok(r.Free(r.written(Stream{}, 16*mib, 0), 0))

		r.kernel(unknown, sim.Read(output, 32*mib))
		r.ok(r.Free(output, 0))
		r.ok(r.Free(r.written(Stream{}, 64*mib, 0), 0))
		if again := must(r.OpenPool(0, "pool", GraphPool)); again == pool || r.stats().Retries != 2 {
			t.Errorf("flags %d: the pool's id went from %d to %d, after %d retries", flags, pool, again, r.stats().Retries)
		}
	}
}

func TestFreedInputStaysUntilItsGraphHasFinished(t *testing.T) {
	r := newRig(t)
	on, pool := r.stream(0, Announced), must(r.OpenPool(0, "pool", GraphPool))
	input := r.written(Stream{}, 8*mib, 0)
	id, _ := r.capture(on, pool, func() {
		r.in(0, func() error { return r.sim.MemsetD8Async(input, 0, 8*mib, on.Handle) })
	})
	r.ok(r.Free(input, 0))
	before := r.stats().Held
	r.GraphFinished(id)
	if after := r.stats().Held; before != 8*mib || after != 0 {
		t.Errorf("%d bytes were held, and then %d", before, after)
	}
}

func TestCheckpointBringsBuffersBack(t *testing.T) {
	r := newRig(t)
	on, pool := r.stream(0, Announced), must(r.OpenPool(0, "pool", GraphPool))
	var first []cuda.DevicePtr
	r.capture(on, pool, func() { first = append(first, r.written(on, 100, pool), r.written(on, 20*mib, pool)) })
	saved := must(r.SaveCheckpoint(pool))
	r.ok(r.Free(first[1], 0))
	r.capture(on, pool, func() {
		r.written(on, 30*mib, pool)
		if err := r.RestoreCheckpoint(saved); !errors.Is(err, alloc.ErrCapturing) {
			t.Errorf("during a capture: %v", err)
		}
	})
	r.ok(r.RestoreCheckpoint(saved))
	slices.Sort(first)
	if live := must(r.PoolBuffers(pool)); !slices.Equal(live, first) || r.stats().All.Requested.Current != 20*mib+100 {
		t.Errorf("live are %#x, want %#x", live, first)
	}
	r.ok(r.DropCheckpoint(saved))
	if err := r.RestoreCheckpoint(saved); !errors.Is(err, alloc.ErrInvalid) {
		t.Errorf("a dropped checkpoint: %v", err)
	}
}

func TestShortHistoryKeepsTheLatestTags(t *testing.T) {
	r := newRig(t)
	r.ok(r.SetHistory(6))
	for i := range Tag(50) {
		r.ok(r.Free(must(r.Alloc(Stream{}, 100, 0, 2*i+1)), 2*i+2))
	}
	r.ok(r.Trim(0, nil, 777))
	view := must(r.View(0, nil))
	last := map[string]Tag{}
	for _, step := range view.Steps {
		last[step.Name] = step.Tag
	}
	if last["alloc"] != 99 || last["free_requested"] != 100 || last["segment_free"] != 777 {
		t.Errorf("the last tags are %v", last)
	}
}

// PyTorch writes the address of a failure as device_free.
func TestAFailureUnderAFractionSaysWhatTheDeviceHadFree(t *testing.T) {
	r := newRig(t)
	r.ok(errors.Join(r.SetHistory(100), r.SetDefaultLimit(0, 64*mib)))
	r.written(Stream{}, 48*mib, 0)
	if _, err := r.Alloc(Stream{}, 32*mib, 0, 0); !errors.Is(err, alloc.ErrOutOfMemory) {
		t.Fatal(err)
	}
	steps := must(r.View(0, nil)).Steps
	if last := steps[len(steps)-1]; last.Name != "oom" || last.Addr != (1024-48)*mib {
		t.Errorf("the last step is %+v", last)
	}
}

// A graph has thousands of allocations, and each driver call costs about as much as the rest of one.
func TestCapturedHitOnlyAsksWhichCaptureItIsIn(t *testing.T) {
	r := newRig(t)
	on, pool := r.stream(0, Announced|UndeclaredUses), must(r.OpenPool(0, "graphs", GraphPool))
	pair := func() { r.ok(r.Free(must(r.Alloc(on, 4096, pool, 0)), 0)) }
	r.capture(on, pool, func() {
		pair()
		all, questions := r.sim.Calls(), r.sim.Calls("StreamGetCaptureInfo")
		pair()
		if all, questions = r.sim.Calls()-all, r.sim.Calls("StreamGetCaptureInfo")-questions; all != questions || all > 3 {
			t.Errorf("%d driver calls, of which %d ask about the capture", all, questions)
		}
	})
}
