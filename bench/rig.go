package main

import (
	"context"
	"errors"
	"time"

	"github.com/gpumem/gpumem/alloc"
)

// rig is an allocator with a stream, and the times of the calls made on it.
type rig struct {
	*alloc.Allocator
	s alloc.Stream

	names []string // in the order of their first time
	times map[string][]time.Duration
}

// withRig runs f on a new allocator. Buffers that f leaves live on the rig's stream are freed.
func withRig(config alloc.Config, f func(*rig) error) (err error) {
	r := &rig{times: map[string][]time.Duration{}}
	if r.Allocator, err = alloc.Open(config); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.Close()) }()
	if r.s, err = r.Stream(context.Background()); err != nil {
		return err
	}
	return r.s.Scope(func(*alloc.Scope) error { return f(r) })
}

// fastest runs f on a new rig in each round. It returns the least median under each name,
// and the names in order. A round that fails is noted under what, and gives no figures.
func (b *bench) fastest(what string, f func(*rig) error) (best figures, names []string) {
	best = figures{}
	for range b.Rounds {
		b.fail(what, withRig(b.config(), func(r *rig) error {
			if err := f(r); err != nil {
				return err
			}
			best.keepLeast(r.medians())
			names = r.names
			return nil
		}))
	}
	return best, names
}

// time runs a call, and notes its time under a name.
func (r *rig) time(name string, call func() error) error {
	began := time.Now()
	err := call()
	took := time.Since(began)
	if r.times[name] == nil {
		r.names = append(r.names, name)
	}
	r.times[name] = append(r.times[name], took)
	return err
}

// medians returns the median microseconds under each name.
func (r *rig) medians() figures {
	f := figures{}
	for name, times := range r.times {
		f[name] = microseconds(median(times))
	}
	return f
}

// errorOf returns a call's error alone.
func errorOf[T any](_ T, err error) error { return err }

// allocAndFree leaves a size in the stream's cache.
func allocAndFree(s alloc.Stream, size int64) error {
	b, err := s.Alloc(size)
	if err != nil {
		return err
	}
	return b.Free()
}
