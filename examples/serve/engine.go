package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/transfer"
)

// engine is one version of the model on the device.
type engine struct {
	config
	version int
	model   *model
	weights map[*matrix]alloc.Buffer
	kernels kernels
	idle    chan *lane
	undo    []func() error

	sleepers []sleeper
	asleep   bool // some of them may be
}

// A sleeper is a pool, and what its sleep keeps.
type sleeper struct {
	pool interface {
		Sleep(context.Context, alloc.Contents) error
		WakeContext(context.Context) error
	}
	contents alloc.Contents
}

// loadEngine uploads the weights, captures the graphs and warms up. Another engine can go
// on serving meanwhile.
func (srv *server) loadEngine(ctx context.Context, version int) (*engine, error) {
	e := &engine{
		config: srv.config, version: version, model: randomModel(srv.shape, srv.number, version),
		weights: map[*matrix]alloc.Buffer{}, idle: make(chan *lane, srv.lanes),
	}
	// Requests run on other streams, so the uploads must have finished first.
	err := srv.withStream(ctx, func(s alloc.Stream) error { return errors.Join(e.load(ctx, s, srv.kv), s.Sync(ctx)) })
	if err != nil {
		return nil, errors.Join(fmt.Errorf("loading version %d of model %d: %w", version, srv.number, err), e.close())
	}
	return e, nil
}

func (e *engine) load(ctx context.Context, s alloc.Stream, kv *kvStore) error {
	a := s.Allocator()
	if err := e.uploadWeights(ctx, s); err != nil {
		return err
	}
	e.onClose(func() error { return a.Do(e.kernels.unload) })
	if err := a.Do(func() error { return e.kernels.load(a.Driver()) }); err != nil {
		return err
	}
	for range e.lanes {
		l := &lane{engine: e}
		if err := l.open(ctx, s); err != nil {
			return err
		}
		if err := l.warmUp(s, kv); err != nil {
			return err
		}
		e.idle <- l
	}
	return nil
}

func (e *engine) uploadWeights(ctx context.Context, s alloc.Stream) error {
	pool, err := s.Allocator().NewPool("weights", alloc.ReadOnly()) // so only its first sleep copies them
	if err != nil {
		return err
	}
	e.onClose(pool.Close)
	e.sleepers = append(e.sleepers, sleeper{pool, alloc.KeepContents})
	for _, m := range e.model.multiplied() {
		b, err := pool.Alloc(s, int64(len(m.values))*floatSize)
		if err != nil {
			return err
		}
		e.weights[m] = b
		e.onClose(b.Free)
		if _, err := transfer.Upload(ctx, s, b, m.values); err != nil {
			return err
		}
	}
	return nil
}

// sleep gives up the memory of the weights and the graphs. No request may be running.
func (e *engine) sleep(ctx context.Context) (err error) {
	e.asleep = true
	for _, each := range e.sleepers {
		err = errors.Join(err, each.pool.Sleep(ctx, each.contents))
	}
	return err
}

// wake undoes sleep, with no new capture. After a failure, a second call goes on from there.
func (e *engine) wake(ctx context.Context) error {
	for _, each := range e.sleepers {
		if err := each.pool.WakeContext(ctx); err != nil {
			return err
		}
	}
	e.asleep = false
	return nil
}

func (e *engine) onClose(f func() error) { e.undo = append(e.undo, f) }

// close must not overlap a capture, which closing a cuBLAS handle would break.
func (e *engine) close() (err error) {
	for i := len(e.undo) - 1; i >= 0; i-- {
		err = errors.Join(err, e.undo[i]())
	}
	return err
}
