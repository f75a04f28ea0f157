//go:build linux && cgo

package capi

import (
	"bufio"
	"compress/gzip"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/ctable"
)

// A recorded call frees a buffer if its size is 0.
type recordedCall struct{ buffer, size int64 }

// recording returns the calls of a bundled trace that has one stream, and its most live bytes.
func recording(name string) (calls []recordedCall, peak int64) {
	file := get(os.Open("../trace/testdata/" + name + ".trace.gz"))
	defer func() { must(file.Close()) }()
	var live int64
	sizes := map[int64]int64{}
	for lines := bufio.NewScanner(get(gzip.NewReader(file))); lines.Scan(); {
		words := strings.Fields(lines.Text())
		if len(words) < 2 || words[0] != "a" && words[0] != "f" {
			continue
		}
		c := recordedCall{buffer: get(strconv.ParseInt(words[1], 10, 64))}
		if words[0] == "a" {
			c.size = get(strconv.ParseInt(words[2], 10, 64))
		}
		live += c.size - sizes[c.buffer]
		calls, sizes[c.buffer], peak = append(calls, c), c.size, max(peak, live)
	}
	return calls, peak
}

// replay makes the calls three times, and returns the most that was reserved. A history keeps the shelves shut.
func replay(t *testing.T, calls []recordedCall, limit, history int64) int64 {
	t.Helper()
	must(openOn(sim.New(sim.Config{Memory: 80 << 30})))
	defer func() { must(table.Close()) }()
	must(table.SetLimit(0, limit))
	must(table.SetHistory(history))
	for range 3 {
		live := map[int64]cuda.DevicePtr{}
		for _, c := range calls {
			var err error
			if c.size == 0 {
				table.FreeQuickly(live[c.buffer])
				delete(live, c.buffer)
			} else if live[c.buffer], err = table.Alloc(ctable.Stream{Flags: ctable.UndeclaredUses}, c.size, 0, 0); err != nil {
				t.Errorf("under a limit of %d: %v", limit, err)
				break
			}
		}
		for _, buffer := range slices.Sorted(maps.Keys(live)) {
			table.FreeQuickly(live[buffer])
		}
	}
	return current.Load().Allocators()[0].Stats().PeakReserved
}

func TestShelvesCostTheRecordingsLittleMemory(t *testing.T) {
	names := []string{"resnet-multiscale", "gpt2-train", "llama-finetune", "llama-generate", "long-finetune", "long-prefill"}
	if testing.Short() {
		names = names[:2]
	}
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			calls, live := recording(name)
			with, without := replay(t, calls, 0, 0)-live, replay(t, calls, 0, 1)-live
			if t.Logf("%d MiB of waste with shelves, and %d without", with/miB, without/miB); with > without+32*miB {
				t.Fail()
			}
			replay(t, calls, live+live/200+64*miB, 0)
		})
	}
}

// One request in seven is for over 1 MiB, and enters Go. If those took the units that the shelves
// have been granted, the small ones would have to enter it too.
func TestLargeBuffersLeaveTheShelvesTheirRoom(t *testing.T) {
	const requests = 50_000
	on := ctable.Stream{Flags: ctable.UndeclaredUses}
	for seed := range uint64(8) {
		must(openOn(sim.New(sim.Config{Memory: 80 << 30})))
		random, entries := rand.New(rand.NewPCG(seed, 2)), 0
		for range requests {
			size := int64(math.Exp2(8 + 14*random.Float64()))
			p := table.TryAlloc(on, size, 0)
			if p == 0 {
				p, entries = get(table.Alloc(on, size, 0, 0)), entries+1
			}
			table.FreeQuickly(p)
		}
		if entries > requests/6 {
			t.Errorf("seed %d: %d of %d requests entered Go", seed, entries, requests)
		}
		must(table.Close())
	}
}
