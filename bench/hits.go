package main

import (
	"context"
	"errors"
	"time"

	"github.com/dustin/go-humanize"
	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
)

const slowestHit, otherWork = "hit", "other"

// hits measures how long other work can hold up a cache hit.
func (b *bench) hits() error {
	rows := [][]string{{"Beside", "That work", "The slowest hit"}}
	for _, beside := range []struct {
		name string
		run  func(*rig) error
	}{
		{"a goroutine that sleeps", func(r *rig) error {
			return r.hitsBeside(func() error { time.Sleep(100 * time.Millisecond); return nil })
		}},
		{"a snapshot with " + humanize.Comma(int64(b.events)) + " events", b.hitsBesideSnapshot},
		{"another stream's miss of 8 GiB", hitsBesideMiss},
		{"the same while a third stream captures", hitsBesideMissInCapture},
	} {
		best, _ := b.fastest(beside.name, beside.run)
		rows = append(rows, row(beside.name, best.get(otherWork), best.get(slowestHit)))
	}
	return b.table("Microseconds for the slowest cache hit, beside other work", rows)
}

// hitsBeside allocates and frees without pause on a stream of its own, while work runs.
func (r *rig) hitsBeside(work func() error) error {
	const size = 4 * kib
	hot, err := r.Stream(context.Background())
	if err != nil {
		return err
	}
	// A live neighbour keeps other streams from taking the memory, which would make a hit a miss.
	neighbour, err := hot.Alloc(size)
	if err := errors.Join(err, allocAndFree(hot, size)); err != nil {
		return err
	}
	var longest time.Duration
	var stop atomic.Bool
	started, stopped := make(chan struct{}), make(chan error)
	go func() {
		var err error
		last := time.Now()
		close(started)
		for err == nil && !stop.Load() {
			err = allocAndFree(hot, size)
			now := time.Now()
			longest, last = max(longest, now.Sub(last)), now
		}
		stopped <- err
	}()
	<-started
	err = r.time(otherWork, work)
	stop.Store(true)
	err = errors.Join(err, <-stopped, neighbour.Free())
	r.times[slowestHit] = []time.Duration{longest}
	return err
}

func (b *bench) hitsBesideSnapshot(r *rig) error {
	err := r.SetHistory(b.events)
	for i := 0; i < b.events/2 && err == nil; i++ {
		err = allocAndFree(r.s, kib)
	}
	if err != nil {
		return err
	}
	return r.hitsBeside(func() error { r.Snapshot(); return nil })
}

func hitsBesideMiss(r *rig) error {
	missing, err := r.Stream(context.Background())
	if err != nil {
		return err
	}
	var large alloc.Buffer
	err = r.hitsBeside(func() (err error) { large, err = missing.Alloc(8 * gib); return err })
	return errors.Join(err, large.Free())
}

func hitsBesideMissInCapture(r *rig) error {
	pool, err := capture.NewPool(r.Allocator, "graphs")
	if err != nil {
		return err
	}
	_, err = capture.Run(context.Background(), r.s, pool, func(*capture.Scope) error {
		return errors.Join(hitsBesideMiss(r), r.fillScratch())
	})
	return err
}
