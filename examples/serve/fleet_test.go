package main

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/gputest"
)

// crowd opens so many sessions of a page each on one model.
func (f *fixture) crowd(model, sessions int) (all []*conversation) {
	weights := randomModel(f.shape, model, 1)
	for i := range sessions {
		c := f.session(fmt.Sprint(i))
		c.model, c.version, c.cpu = model, 1, newReference(weights)
		all = append(all, c)
	}
	return all
}

// speak has each session say a token, from so many clients at once.
func speak(sessions []*conversation, clients int) error {
	var group sync.WaitGroup
	errs := make([]error, clients)
	for client := range clients {
		group.Go(func() {
			for i := client; i < len(sessions) && errs[client] == nil; i += clients {
				errs[client] = sessions[i].say(randomText(uint64(i), 1))
			}
		})
	}
	group.Wait()
	return errors.Join(errs...)
}

func TestMemoryFollowsTheLoadBetweenModels(t *testing.T) {
	eachDevice(t, func(c *config) { c.models, c.width, c.layers, c.lanes, c.resident = 2, 48, 4, 2, c.maxSessions }, func(t *testing.T, f *fixture) {
		const share = 2 * alloc.ElasticUnit // what the KV caches can have while both models are awake
		available, err := f.allocator.Available()
		f.must(err)
		if available != f.fleet.budget {
			t.Errorf("%d bytes are available on a budget of %d", available, f.fleet.budget)
		}
		limit := f.allocator.Stats().Reserved + share
		f.must(f.allocator.SetLimit(limit))
		f.allocator.ResetPeaks()
		sessions := int(3 * share / f.pageBytes() / 2)
		crowds := [2][]*conversation{f.crowd(0, sessions), f.crowd(1, sessions)}
		for _, busy := range []int{0, 1, 0, 1} {
			f.must(speak(crowds[busy], 2))
			working, idle := f.fleet.servers[busy], f.fleet.servers[1-busy]
			if working.kv.buffer.Backed() <= share || idle.kv.buffer.Backed() != 0 || !idle.engine.asleep {
				t.Errorf("with the load on model %d it has %d bytes of cache, and the other %d with asleep %v",
					busy, working.kv.buffer.Backed(), idle.kv.buffer.Backed(), idle.engine.asleep)
			}
		}
		var mixed []*conversation
		for i := range sessions {
			mixed = append(mixed, crowds[0][i], crowds[1][i])
		}
		f.must(speak(mixed, 3))
		if peak := f.allocator.Stats().PeakReserved; peak > limit {
			t.Errorf("a peak of %d bytes under a limit of %d", peak, limit)
		}
	})
}

func TestALimitWithNoRoomForBothModelsIsRefusedAtTheStart(t *testing.T) {
	c := defaultConfig()
	c.width, c.layers, c.lanes = 8, 1, 1
	d := gputest.Open(t, alloc.Config{Limit: 18 << 20})
	c.openBLAS = simulate(d.Sim)
	if _, err := newFleet(t.Context(), d.Allocator, c); !errors.Is(err, alloc.ErrOutOfMemory) || !strings.Contains(err.Error(), "of model 1") {
		t.Errorf("got error %v", err)
	}
}
