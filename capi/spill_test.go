//go:build linux && cgo

package capi

import (
	"errors"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capi/internal/service"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/ctable"
)

func TestCallerIsAskedBeforeASpillAndShelvesNoSpilledBuffer(t *testing.T) {
	onShelves(t, func(*machine) {
		on, asking := ctable.Stream{}, ctable.Stream{Flags: ctable.AskBeforeSpill}
		must(errors.Join(table.SetLimit(0, 4*miB), table.SetSpill(16*miB)))
		small := shelve(asking, 1000)
		same("a shelf serves a call with the flag or without", table.TryAlloc(on, 1000, 0), small)
		must(table.Free(small, 0))
		get(table.Alloc(asking, 4*miB, 0, 0))

		refused("a caller that asks first", second(table.Alloc(asking, 1000, 0, 0)), ctable.WouldSpill)
		same("failures", get(table.Stats(0)).Failures, 0)
		for _, p := range []cuda.DevicePtr{get(table.AllocSpilling(asking, 1000, 0, 0, "train.py:7")), get(table.Alloc(on, 1000, 0, 0))} {
			same("C frees a spilled buffer by itself", table.TryFree(p), false)
		}
		same("the spill's figures", get(table.SpillStats(0)), ctable.SpillStats{Spilled: 2048, Reserved: 2 * miB, PeakReserved: 2 * miB, Limit: 16 * miB, Spills: 2})
		refused("a request past both limits", second(table.Alloc(asking, 16*miB, 0, 0)), ctable.OutOfMemory)
		refused("a resume with no pause", table.PauseSpill(-1), ctable.Invalid)
	})
}

func TestSpillThatCannotBeHadIsAnErrorAtTheStart(t *testing.T) {
	t.Setenv("GPUMEM_SPILL", "lots")
	if _, err := service.Open(sim.New(sim.Config{}), nil); !errors.Is(err, alloc.ErrInvalid) || !strings.Contains(err.Error(), `"lots"`) {
		t.Errorf("opening with a size that is none gave %v", err)
	}
	t.Setenv("GPUMEM_SPILL", "16GiB")
	s := get(service.Open(sim.New(sim.Config{NoHostPages: true}), nil))
	if _, err := s.Alloc(service.Stream{}, 1, 0, 0); !errors.Is(err, alloc.ErrUnsupported) {
		t.Errorf("the first allocation in a container that refuses host pages gave %v", err)
	}
	must(s.SetSpill(0))
	must(s.Free(get(s.Alloc(service.Stream{}, 1, 0, 0)), 0))
	if err := s.SetSpill(miB); !errors.Is(err, alloc.ErrUnsupported) {
		t.Errorf("asking for spill on a device in use gave %v", err)
	}
	must(second(s.Close()))
}

type twoProcesses struct{ queries *int }

func (m twoProcesses) Usage(cuda.UUID) (cuda.Usage, error) {
	*m.queries++
	return cuda.Usage{Processes: []cuda.Process{{PID: 7, Name: "engine", Bytes: miB}, {PID: 8}}}, nil
}

func TestOnlyAFailureAsksForTheOtherProcesses(t *testing.T) {
	s, queries := get(service.Open(sim.New(sim.Config{Memory: 64 * miB}), nil)), 0
	s.Monitor = func() cuda.Monitor { return twoProcesses{&queries} }
	must(s.SetSpill(64 * miB))
	must(s.Free(get(s.Alloc(service.Stream{}, 100*miB, 0, 0)), 0))
	get(s.View(0, nil))
	synctest.Test(t, func(t *testing.T) { // in which no time passes
		for range 3 {
			if _, err := s.Alloc(service.Stream{}, 200*miB, 0, 0); err == nil || !strings.Contains(err.Error(), "engine (process 7)") || queries != 1 {
				t.Errorf("after %d queries, got %v", queries, err)
			}
		}
	})
	must(second(s.Close()))
}

func TestSpillWithinALimitOnLiveBytesIsNoFailure(t *testing.T) {
	s := get(service.Open(sim.New(sim.Config{Memory: 64 * miB}), nil))
	pool := get(s.OpenPool(0, "cupy", service.EagerPool))
	must(errors.Join(s.SetSpill(256*miB), s.SetLiveLimit(pool, 200*miB)))
	must(s.Free(get(s.Alloc(service.Stream{}, 100*miB, pool, 0)), 0))
	if failure := s.Snapshots()[0].Failure; failure != nil {
		t.Errorf("a request that was served left the failure %+v", *failure)
	}
	must(second(s.Close()))
}
