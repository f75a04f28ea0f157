package main

import (
	"fmt"
	"math"
	"os"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpumem/gpumem/report"
)

// guardMemory keeps the command under a cap that a container or ulimit has set. The readers' limits bound
// what a file decodes to, but what a report or a replay then needs depends on what is in it. Go cannot
// recover from a failed allocation, so this watches the heap, and calls refuse while there is still room.
func guardMemory(containerRoom int64, refuse func(error)) {
	mappings := mappingRoom()
	if min(containerRoom, mappings) == math.MaxInt64 {
		return
	}
	// A container counts pages as they are touched, which leaves time to stop. ulimit counts a new
	// slice at once, and one that grows may ask for as much as the whole heap.
	budget := min(containerRoom/5*4, mappings/2)
	go func() {
		samples := []metrics.Sample{{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"}}
		var before int64
		for range time.Tick(10 * time.Millisecond) {
			metrics.Read(samples)
			heap := int64(samples[0].Value.Uint64() - samples[1].Value.Uint64())
			// Garbage must not cause a refusal. Go's memory limit would prevent that too, but a heap that has to pass it crawls.
			if before <= budget/3 && budget/3 < heap {
				debug.SetGCPercent(20)
			}
			if heap > budget || heap > before && mappingRoom() < heap { // threads and gaps take addresses too
				refuse(fmt.Errorf("the input is too large for this process's cap on memory: it has taken %s so far. Raise the cap, or record a shorter history", report.Size(heap)))
			}
			before = heap
		}
	}()
}

// mappingRoom returns how much more memory ulimit -v and ulimit -d let the process map, or math.MaxInt64.
func mappingRoom() int64 {
	var all, data, other int64
	sizes, _ := os.ReadFile("/proc/self/statm") // without it, they count as 0
	_, _ = fmt.Sscan(string(sizes), &all, &other, &other, &other, &other, &data)
	room := int64(math.MaxInt64)
	for resource, used := range map[int]int64{unix.RLIMIT_AS: all, unix.RLIMIT_DATA: data} {
		var limit unix.Rlimit
		if unix.Getrlimit(resource, &limit) == nil && limit.Cur < math.MaxInt64 {
			room = min(room, int64(limit.Cur)-used*int64(os.Getpagesize()))
		}
	}
	return room
}
