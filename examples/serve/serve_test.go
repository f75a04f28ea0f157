package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/gputest"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

// client talks to a server over loopback.
type client struct {
	*http.Client
	url string
}

type statusError struct {
	code int
	body string
}

func (e *statusError) Error() string { return fmt.Sprintf("status %d: %s", e.code, e.body) }

func (c client) call(method, path string, body []byte) ([]byte, error) {
	request, err := http.NewRequest(method, c.url+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	response, err := c.Do(request)
	if err != nil {
		return nil, err
	}
	reply, err := io.ReadAll(response.Body)
	if response.StatusCode != http.StatusOK {
		err = &statusError{response.StatusCode, string(reply)}
	}
	return reply, errors.Join(err, response.Body.Close())
}

// conversation is a session whose every answer is checked against the CPU.
type conversation struct {
	client
	shape
	id      string
	version int
	cpu     *reference
}

func (c *conversation) say(text []byte) error {
	reply, err := c.call(http.MethodPost, "/sessions/"+c.id, text)
	if err != nil {
		return err
	}
	var got answer
	if err := json.Unmarshal(reply, &got); err != nil {
		return err
	}
	if got.Version != c.version {
		if c.cpu != nil {
			text = append(c.cpu.text, text...)
		}
		c.version, c.cpu = got.Version, newReference(randomModel(c.shape, got.Version))
	}
	c.cpu.feed(text)
	return c.cpu.check(got)
}

// fixture is a server that must leave no leak or, on the simulated device, race.
type fixture struct {
	*server
	client
	tb testing.TB
}

func start(tb testing.TB, memory alloc.Config, c config) *fixture {
	tb.Helper()
	d := gputest.Open(tb, memory)
	if d.Sim != nil {
		c.openBLAS = simulate(d.Sim)
	}
	srv, err := newServer(tb.Context(), d.Allocator, c)
	if err != nil {
		tb.Fatal(err)
	}
	web := httptest.NewServer(srv.handler())
	web.Client().Transport.(*http.Transport).MaxIdleConnsPerHost = 256
	f := &fixture{srv, client{web.Client(), web.URL}, tb}
	tb.Cleanup(func() {
		web.Close()
		f.must(srv.close())
	})
	return f
}

// eachDevice runs a test with a small model on the simulated device, and with the
// default width on a GPU.
func eachDevice(t *testing.T, adjust func(*config), test func(*testing.T, *fixture)) {
	c := defaultConfig()
	c.layers, c.lanes = 2, 3
	adjust(&c)
	t.Run("sim", func(t *testing.T) {
		c := c
		c.width = 12
		test(t, start(t, alloc.Config{}, c))
	})
	t.Run("gpu", func(t *testing.T) { test(t, start(t, alloc.Config{Driver: testdevice.GPU(t).Driver}, c)) })
}

func (f *fixture) must(err error) {
	f.tb.Helper()
	if err != nil {
		f.tb.Fatal(err)
	}
}

func (f *fixture) wantStatus(err error, code int, text string) {
	f.tb.Helper()
	if got, ok := errors.AsType[*statusError](err); !ok || got.code != code || !strings.Contains(got.body, text) {
		f.tb.Errorf("got %v, want status %d about %q", err, code, text)
	}
}

func (f *fixture) session(id string) *conversation {
	return &conversation{client: f.client, shape: f.shape, id: id}
}

func randomText(seed uint64, size int) []byte {
	random := rand.New(rand.NewPCG(seed, uint64(size)))
	text := make([]byte, size)
	for i := range text {
		text[i] = byte(random.IntN(vocabulary))
	}
	return text
}

func TestEveryBatchSizeMatchesTheCPU(t *testing.T) {
	for _, eager := range []bool{false, true} {
		t.Run(fmt.Sprint("eager=", eager), func(t *testing.T) {
			eachDevice(t, func(c *config) { c.eager = eager }, func(_ *testing.T, f *fixture) {
				c := f.session("a")
				for size := 1; size <= maxBatch+1; size++ {
					f.must(c.say(randomText(1, size)))
				}
				f.must(c.say(randomText(2, maxTokens-len(c.cpu.text))))
			})
		})
	}
}

func TestGraphsOfALaneShareScratchWithinTheBudget(t *testing.T) {
	eachDevice(t, func(*config) {}, func(t *testing.T, f *fixture) {
		graphPools := 0
		for _, p := range f.allocator.Stats().Pools {
			if p.Name != "graphs" {
				continue
			}
			// The smallest page holds any graph's scratch, so all of them need just that.
			if graphPools++; p.Graphs != len(batchSizes) || p.Reserved != 2<<20 || p.PeakReserved > f.engine.budget.Pool {
				t.Errorf("a lane's pool has %d graphs in %d bytes, after a peak of %d on a budget of %d", p.Graphs, p.Reserved, p.PeakReserved, f.engine.budget.Pool)
			}
		}
		if graphPools != f.lanes {
			t.Errorf("%d graph pools for %d lanes", graphPools, f.lanes)
		}
	})
}

func TestIdleSessionsMoveToTheHostAndBack(t *testing.T) {
	eachDevice(t, func(c *config) { c.resident = 1 }, func(t *testing.T, f *fixture) {
		const sessions, pages = 5, 3
		pinned := f.allocator.Stats().PinnedLive
		var all []*conversation
		for i := range sessions {
			all = append(all, f.session(fmt.Sprint(i)))
			f.must(all[i].say(randomText(uint64(i), pages*pageTokens-2)))
		}
		for _, c := range all {
			f.must(c.say([]byte("x")))
		}
		// The latest session is there as well as the resident one.
		each := pages * f.pageBytes()
		if device, host := f.kv.Stats().Live, f.allocator.Stats().PinnedLive-pinned; device != 2*each || host != (sessions-2)*each {
			t.Errorf("%d bytes on the device and %d on the host, with %d a session", device, host, each)
		}
		for _, c := range all {
			_, err := f.call(http.MethodDelete, "/sessions/"+c.id, nil)
			f.must(err)
		}
		if left := f.kv.Stats().Live + f.allocator.Stats().PinnedLive - pinned; left != 0 {
			t.Errorf("%d bytes outlive their sessions", left)
		}
	})
}

func TestReloadWhileServing(t *testing.T) {
	eachDevice(t, func(c *config) { c.resident = 1 }, func(t *testing.T, f *fixture) {
		const clients, reloads = 6, 3
		before := f.allocator.Stats()
		for round := range uint64(reloads) {
			var group sync.WaitGroup
			reloaded, done := context.WithCancel(t.Context())
			group.Go(func() {
				defer done()
				if _, err := f.call(http.MethodPost, "/reload", nil); err != nil {
					t.Error(err)
				}
			})
			for i := range uint64(clients) {
				group.Go(func() {
					if err := f.converseUntil(reloaded, round*clients+i, int(round)+2); err != nil {
						t.Error(err)
					}
				})
			}
			group.Wait()
		}
		if after := f.allocator.Stats(); after.Live != before.Live || after.PinnedLive != before.PinnedLive {
			t.Errorf("live bytes went from %d and %d pinned to %d and %d", before.Live, before.PinnedLive, after.Live, after.PinnedLive)
		}
	})
}

// converseUntil holds short conversations until one has ended on the given version.
func (f *fixture) converseUntil(reloaded context.Context, seed uint64, version int) error {
	for {
		last := reloaded.Err() != nil
		c := f.session(fmt.Sprint(seed))
		for _, size := range []int{9, 1, 7, 2, 1} {
			if err := c.say(randomText(seed, size)); err != nil {
				return err
			}
		}
		if _, err := f.call(http.MethodDelete, "/sessions/"+c.id, nil); err != nil || c.version == version {
			return err
		}
		if last {
			return fmt.Errorf("version %d still serves after the reload", c.version)
		}
	}
}

func TestSessionsOutliveAReload(t *testing.T) {
	eachDevice(t, func(c *config) { c.resident = 0 }, func(t *testing.T, f *fixture) {
		offloaded, resident := f.session("a"), f.session("b")
		f.must(errors.Join(offloaded.say(randomText(1, 20)), resident.say(randomText(2, 20))))
		_, err := f.call(http.MethodPost, "/reload", nil)
		f.must(errors.Join(err, resident.say([]byte("x")), offloaded.say([]byte("y"))))
		if resident.version != 2 || offloaded.version != 2 {
			t.Errorf("versions %d and %d answered", resident.version, offloaded.version)
		}
	})
}

func TestRefusalsLoseNothing(t *testing.T) {
	eachDevice(t, func(c *config) { c.maxSessions = 1 }, func(t *testing.T, f *fixture) {
		c := f.session("a")
		f.wantStatus(f.session("refused").say(make([]byte, 1000)), http.StatusBadRequest, "at most 256")
		f.must(c.say([]byte("hello")))
		f.wantStatus(c.say(nil), http.StatusBadRequest, "at least one")
		f.wantStatus(c.say(make([]byte, maxTokens-4)), http.StatusBadRequest, "at most 256")
		f.wantStatus(f.session("b").say([]byte("x")), http.StatusServiceUnavailable, "too many sessions")

		live := f.allocator.Stats().Live
		f.must(f.allocator.SetLimit(f.allocator.Stats().Reserved))
		_, err := f.call(http.MethodPost, "/reload", nil)
		f.wantStatus(err, http.StatusServiceUnavailable, "out of memory")
		if after := f.allocator.Stats().Live; after != live {
			t.Errorf("a failed reload took live bytes from %d to %d", live, after)
		}
		f.must(c.say([]byte(", world")))
		if c.version != 1 {
			t.Errorf("version %d serves after a failed reload", c.version)
		}
	})
}

func TestCommand(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	output, stdout := io.Pipe()
	exited := make(chan error, 1)
	go func() {
		err := run(ctx, []string{"-sim", "-port=0", "-width=8", "-layers=1", "-lanes=1"}, stdout)
		exited <- errors.Join(err, stdout.CloseWithError(err))
	}()
	line, err := bufio.NewReader(output).ReadString('\n')
	url := strings.TrimSpace(strings.TrimPrefix(line, "listening on "))
	if err != nil || !strings.HasPrefix(url, "http://127.0.0.1:") {
		t.Fatalf("it printed %q: %v", line, err)
	}
	c := conversation{client: client{new(http.Client), url}, shape: shape{8, 1}, id: "a"}
	if err := c.say([]byte("hello")); err != nil {
		t.Error(err)
	}
	for path, want := range map[string]string{"/metrics": `pool="weights"`, "/debug/gpumem/": "batch of 16"} {
		if page, err := c.call(http.MethodGet, path, nil); err != nil || !bytes.Contains(page, []byte(want)) {
			t.Errorf("%s lacks %s: %v", path, want, err)
		}
	}
	stop()
	if err := <-exited; err != nil {
		t.Error(err)
	}
}
