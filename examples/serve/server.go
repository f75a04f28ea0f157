package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/gpumem/gpumem/alloc"
)

type config struct {
	shape
	// models is how many models there are, each with weights and sessions of its own.
	models int
	// lanes is how many of a model's requests are on the device at once.
	lanes int
	// resident is how many idle sessions keep their KV cache on the device, and
	// maxSessions how many there may be in all.
	resident, maxSessions int
	// eager runs each kernel by itself, with no graphs.
	eager    bool
	scratch  scratch
	openBLAS func() (blas, error)
}

var errLength = fmt.Errorf("a request has at least one byte, and a session at most %d in all", maxTokens)

// server serves one model.
type server struct {
	config
	fleet    *fleet
	number   int
	kv       *kvStore
	sessions sessions

	reloading sync.Mutex
	// serving is held for reading by each request, and for writing to swap the engine, put
	// it to sleep or wake it.
	serving sync.RWMutex
	engine  *engine
}

func newServer(ctx context.Context, f *fleet, c config, number int) (*server, error) {
	srv := &server{config: c, fleet: f, number: number, sessions: sessions{byID: map[string]*session{}}}
	err := srv.withStream(ctx, func(s alloc.Stream) (err error) {
		// One more session is the warm-up of a reload.
		srv.kv, err = openStore(s, c.pageBytes(), (c.maxSessions+1)*maxPages)
		return err
	})
	if err != nil {
		return nil, err
	}
	if srv.engine, err = srv.loadEngine(ctx, 1); err != nil {
		return nil, errors.Join(err, srv.kv.close())
	}
	return srv, nil
}

func (srv *server) withStream(ctx context.Context, f func(alloc.Stream) error) error {
	s, err := srv.fleet.allocator.Stream(ctx)
	if err != nil {
		return err
	}
	return errors.Join(f(s), s.Release())
}

// close frees everything. No request may be running.
func (srv *server) close() (err error) {
	for _, ses := range srv.sessions.byID {
		err = errors.Join(err, ses.cache.drop(srv.kv))
	}
	return errors.Join(err, srv.engine.close(), srv.kv.close())
}

// offloadOne moves the oldest idle session to the host, if there are more than keep.
func (srv *server) offloadOne(s alloc.Stream, keep int) (moved bool, err error) {
	ses := srv.sessions.victim(keep)
	if ses == nil {
		return false, nil
	}
	defer srv.sessions.release(ses)
	return true, ses.cache.offload(s, srv.kv)
}

// sleepIfIdle puts the model to sleep, unless it is serving or asleep already.
func (srv *server) sleepIfIdle(ctx context.Context) (slept bool, err error) {
	if !srv.serving.TryLock() { // two models that waited for each other would never go on
		return false, nil
	}
	defer srv.serving.Unlock()
	if srv.engine.asleep {
		return false, nil
	}
	return true, srv.engine.sleep(ctx)
}

// beginServing wakes the model if need be. Unless it fails, it returns with serving held
// for reading.
func (srv *server) beginServing(ctx context.Context) error {
	for srv.serving.RLock(); srv.engine.asleep; srv.serving.RLock() {
		srv.serving.RUnlock()
		srv.serving.Lock()
		err := srv.withStream(ctx, func(s alloc.Stream) error {
			return srv.fleet.withRoom(ctx, s, srv, func() error { return srv.engine.wake(ctx) })
		})
		srv.serving.Unlock()
		if err != nil {
			return err
		}
	}
	return nil
}

// reload loads the next version beside the one that is serving, and swaps them.
// If that fails, as when both do not fit, the old one goes on.
func (srv *server) reload(ctx context.Context) (version int, err error) {
	srv.reloading.Lock()
	defer srv.reloading.Unlock()
	old := srv.engine
	next, err := srv.loadEngine(ctx, old.version+1)
	if err != nil {
		return old.version, err
	}
	srv.serving.Lock()
	srv.engine = next
	srv.serving.Unlock()
	return next.version, old.close()
}

// answer is the model's prediction after a session's text so far.
type answer struct {
	Version int       `json:"version"`
	Tokens  int       `json:"tokens"`
	Next    int       `json:"next"`
	Logits  []float32 `json:"logits"`
}

// extend appends text to a session. If it fails, the session's text is as it was.
func (srv *server) extend(ctx context.Context, id string, text []byte) (answer, error) {
	if len(text) == 0 || len(text) > maxTokens {
		return answer{}, errLength
	}
	ses, err := srv.sessions.acquire(id, srv.maxSessions)
	if err != nil {
		return answer{}, err
	}
	defer srv.sessions.release(ses)
	whole := slices.Concat(ses.text, text)
	if len(whole) > maxTokens {
		return answer{}, errLength
	}

	if err := srv.beginServing(ctx); err != nil {
		return answer{}, err
	}
	defer srv.serving.RUnlock()
	var l *lane
	select {
	case l = <-srv.engine.idle:
		defer func() { l.idle <- l }()
	case <-ctx.Done():
		return answer{}, context.Cause(ctx)
	}
	var logits []float32
	err = srv.withStream(ctx, func(s alloc.Stream) (err error) {
		logits, err = srv.predict(ctx, s, l, &ses.cache, whole)
		return err
	})
	if err != nil {
		return answer{}, errors.Join(err, ses.cache.drop(srv.kv)) // the text is enough to fill it again
	}
	ses.text = whole
	return answer{l.version, len(whole), slices.Index(logits, slices.Max(logits)), logits}, nil
}

// predict runs the part of text that is not in the cache.
func (srv *server) predict(ctx context.Context, s alloc.Stream, l *lane, cache *kvCache, text []byte) (logits []float32, err error) {
	for moved := true; moved; {
		if moved, err = srv.offloadOne(s, srv.resident); err != nil {
			return nil, err
		}
	}
	if cache.version != l.version {
		if err := cache.drop(srv.kv); err != nil {
			return nil, err
		}
		cache.version = l.version
	}
	err = srv.fleet.withRoom(ctx, s, srv, func() (err error) {
		if err = cache.makeRoom(s, srv.kv, len(text)); err == nil {
			logits, err = l.run(s, cache, text[cache.tokens:])
		}
		return err
	})
	return logits, err
}

// forget ends a session. One that does not exist is already forgotten.
func (srv *server) forget(id string) error {
	ses, err := srv.sessions.acquire(id, 0)
	if errors.Is(err, errFull) {
		return nil
	}
	defer srv.sessions.release(ses)
	ses.text = nil
	return ses.cache.drop(srv.kv)
}
