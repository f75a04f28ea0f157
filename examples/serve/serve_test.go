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
	"slices"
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
	model   int
	version int
	cpu     *reference
}

func (c *conversation) say(text []byte) error {
	reply, err := c.call(http.MethodPost, fmt.Sprintf("/sessions/%s?model=%d", c.id, c.model), text)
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
		c.version, c.cpu = got.Version, newReference(randomModel(c.shape, c.model, got.Version))
	}
	c.cpu.feed(text)
	return c.cpu.check(got)
}

// fixture is the first server of a fleet that must leave no leak or, on the simulated device, race.
type fixture struct {
	*server
	client
	allocator *alloc.Allocator
	tb        testing.TB
}

func start(tb testing.TB, memory alloc.Config, c config) *fixture {
	tb.Helper()
	d := gputest.Open(tb, memory)
	if d.Sim != nil {
		c.openBLAS = simulate(d.Sim)
	}
	models, err := newFleet(tb.Context(), d.Allocator, c)
	if err != nil {
		tb.Fatal(err)
	}
	web := httptest.NewServer(models.handler())
	web.Client().Transport.(*http.Transport).MaxIdleConnsPerHost = 256
	f := &fixture{models.servers[0], client{web.Client(), web.URL}, d.Allocator, tb}
	tb.Cleanup(func() {
		web.Close()
		f.must(models.close())
	})
	return f
}

// eachDevice runs a test with a small model on the simulated device, and with the
// default width on a GPU, unless adjust sets another.
func eachDevice(t *testing.T, adjust func(*config), test func(*testing.T, *fixture)) {
	c := defaultConfig()
	c.models, c.layers, c.lanes = 1, 2, 3
	adjust(&c)
	t.Run("sim", func(t *testing.T) {
		c := c
		if c.width == defaultConfig().width {
			c.width = 12
		}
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

func TestALanesGraphsAndPromptsShareScratch(t *testing.T) {
	eachDevice(t, func(*config) {}, func(t *testing.T, f *fixture) {
		eager := f.allocator.Stats().Pools[0].Allocs
		f.must(f.session("a").say(randomText(1, maxTokens)))
		stats, graphPools := f.allocator.Stats(), 0
		if made := stats.Pools[0].Allocs - eager; made != 0 {
			t.Errorf("the prompt made %d buffers outside its lane's pool", made)
		}
		for _, p := range stats.Pools {
			if p.Name != "graphs" {
				continue
			}
			// One unit holds any graph's scratch, and a prompt needs at most one more, for its large buffers.
			if graphPools++; p.Graphs != len(batchSizes) || p.Reserved > 2*alloc.ElasticUnit {
				t.Errorf("a lane's pool has %d graphs in %d bytes", p.Graphs, p.Reserved)
			}
		}
		if graphPools != f.lanes {
			t.Errorf("%d graph pools for %d lanes", graphPools, f.lanes)
		}
	})
}

// kvBytes returns the size of the pages that sessions have on the device.
func (srv *server) kvBytes() (bytes int64) {
	for _, slot := range slices.Concat(srv.kv.slabs...) {
		if slot.taken {
			bytes += srv.pageBytes()
		}
	}
	return bytes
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
		if device, host := f.kvBytes(), f.allocator.Stats().PinnedLive-pinned; device != 2*each || host != (sessions-2)*each {
			t.Errorf("%d bytes on the device and %d on the host, with %d a session", device, host, each)
		}
		for _, c := range all {
			_, err := f.call(http.MethodDelete, "/sessions/"+c.id, nil)
			f.must(err)
		}
		if left := f.kv.pool.Stats().Live + f.allocator.Stats().PinnedLive - pinned; left != 0 {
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

		_, err := f.call(http.MethodPost, "/reload?model=1", nil)
		f.wantStatus(err, http.StatusNotFound, "from 0 to 0")

		live := f.allocator.Stats().Live
		f.must(f.allocator.SetLimit(f.allocator.Stats().Reserved))
		_, err = f.call(http.MethodPost, "/reload", nil)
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
	url, _, _ := strings.Cut(strings.TrimPrefix(line, "listening on "), " ")
	if err != nil || !strings.HasPrefix(url, "http://127.0.0.1:") {
		t.Fatalf("it printed %q: %v", line, err)
	}
	c := conversation{client: client{new(http.Client), url}, shape: shape{8, 1}, id: "a", model: 1}
	if err := c.say([]byte("hello")); err != nil {
		t.Error(err)
	}
	for path, want := range map[string]string{"/metrics": `pool="weights"`, "/debug/gpumem/": "batch of 16", "/": "Live buffers over time"} {
		if page, err := c.call(http.MethodGet, path, nil); err != nil || !bytes.Contains(page, []byte(want)) {
			t.Errorf("%s lacks %s: %v", path, want, err)
		}
	}
	stop()
	if err := <-exited; err != nil {
		t.Error(err)
	}
}
