package main

import (
	"context"
	"errors"

	"github.com/gpumem/gpumem/alloc"
)

// fleet is several models that share one allocator, and so one limit. No model has a share
// of its own: the one that is short of memory takes it from those that are idle.
type fleet struct {
	allocator *alloc.Allocator
	servers   []*server
	// budget is what the KV caches can have together while every model is awake.
	budget int64
}

func newFleet(ctx context.Context, a *alloc.Allocator, c config) (_ *fleet, err error) {
	if min(c.models, c.width, c.layers, c.lanes, c.maxSessions) < 1 || c.resident < 0 {
		return nil, errors.New("the models, width, layers, lanes and sessions must be at least 1, and the resident sessions at least 0")
	}
	f := &fleet{allocator: a}
	// Loading captures the graphs and runs the longest prompt on every lane. Whatever that
	// took is then out of the KV caches' reach, so they can grow until they are refused.
	f.budget, err = a.Budget(ctx, func() error {
		for number := range c.models {
			srv, err := newServer(ctx, f, c, number)
			if err != nil {
				return err
			}
			f.servers = append(f.servers, srv)
		}
		return nil
	})
	if err != nil {
		return nil, errors.Join(err, f.close())
	}
	return f, nil
}

// close frees everything. No request may be running.
func (f *fleet) close() (err error) {
	for _, srv := range f.servers {
		err = errors.Join(err, srv.close())
	}
	return err
}

// withRoom calls try for a model until it has enough memory, or no more can be freed.
func (f *fleet) withRoom(ctx context.Context, s alloc.Stream, needy *server, try func() error) error {
	for {
		failure := try()
		if !errors.Is(failure, alloc.ErrOutOfMemory) {
			return failure
		}
		if freed, err := f.freeSome(ctx, s, needy); !freed || err != nil {
			return errors.Join(failure, err)
		}
	}
}

// freeSome takes one step that frees memory, and reports whether there was one. Other models
// lose their idle sessions and then their weights, before the needy one loses a session.
func (f *fleet) freeSome(ctx context.Context, s alloc.Stream, needy *server) (freed bool, err error) {
	for _, other := range f.servers {
		if other == needy {
			continue
		}
		if freed, err = other.offloadOne(s, 0); !freed && err == nil {
			freed, err = other.sleepIfIdle(ctx)
		}
		if freed || err != nil {
			return freed, err
		}
	}
	return needy.offloadOne(s, 0)
}
