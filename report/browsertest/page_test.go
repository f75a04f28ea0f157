package browsertest

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/gpumem/gpumem/report"
	"github.com/gpumem/gpumem/snapshot"
)

const (
	mib       = 1 << 20
	ours      = "version-1.json"
	theirs    = "torch-2.11-graph-pool.pickle"
	inSight   = `document.querySelector(".chart").ariaLabel + "."`
	chosen    = ".timeline .chosen"
	wide      = 1280
	pixelsNow = `document.querySelector(".bands").toDataURL()`
)

func TestPage(t *testing.T) {
	browser := startBrowser(t)
	for name, test := range map[string]func(tab){
		"two devices": twoDevices, "the mouse": mouse, "the keyboard, in a narrow window": keyboard, "names stay text": namesStayText,
		"a deep stack": deepStack, "sizes": sizesAgree, "no history": noHistory, "a spike among many events": spike, "steps": steps,
		"many small boxes": smallBoxes, "libraries around the user's calls": underJupyter, "a served page": served,
	} {
		t.Run(name, func(t *testing.T) { test(tab{t, browser}) })
	}
}

func twoDevices(t tab) {
	first, second := t.read(ours), t.read(theirs)
	second.Device.Index = 1
	t.open(wide, first, second)
	t.want(textOf(".verdict h2"), "a request for 2GiB failed, because it is larger than the whole limit of 900MiB.|Live memory peaked at 331MiB, with 414MiB reserved.")
	t.want(textOf(".readout"), "Event 22 of 22 (1m45s in): 78.3MiB live, 198MiB reserved · failed: 2GiB|Event 902 of 2,414 (1.978s in): 331MiB live")
	t.want(textOf("#device-1 .moment tr"), "75.6MiB\t23%\t41\ttrain (record_traces.py:40)")
	t.want(textOf(".pools"), "pending freed, but another stream may still use it")
	t.want(textOf(".graphs"), "capturing for 45s, overdue")
	t.want(`(e => (e.offsetWidth / e.parentNode.offsetWidth).toFixed(2))(document.querySelector(".row .scratch"))`, "0.83") // 30 of 36
}

func mouse(t tab) {
	t.open(wide, t.read(ours))
	// Moment 12 of 22 has a buffer of 128 MiB on top of 82 MiB, in a chart of 945 MiB.
	x, y := t.inChart(12.5/23/1.02, 150.0/945)
	t.do(chromedp.MouseEvent(chromedp.MouseMoved, x, y))
	t.want(textOf(".tip"), "128MiB: model.(*Layer).Forward")
	t.do(chromedp.MouseClickXY(x, y))
	t.want(textOf(".readout"), "Event 12 of 22 (55s in): 210MiB live, 326MiB reserved · peak 210MiB · capture of graph 1")
	t.want(textOf(chosen), "134,217,728 bytes at 0x7f3000a00000, pool 3 (warmup), stream 2\nlive from event 12 to event 13")
	t.want(textOf(chosen), "main.main serve/main.go:31")
	t.want(textOf(".moment [aria-current]"), "163MiB\t78%\t3\tmodel.(*Layer).Forward")
	t.want(textOf(".flame button"), "210MiB all|192MiB main.main (main.go:31)|163MiB model.(*Layer).Forward")

	t.do(chromedp.MouseEvent(chromedp.MouseWheel, x, y, func(p *input.DispatchMouseEventParams) { p.DeltaX, p.DeltaY = 1, -300 }))
	t.want(inSight, "events 6 to 17.")
	left, _ := t.inChart(0, 0)
	t.do(chromedp.MouseEvent(chromedp.MousePressed, x, y, chromedp.ButtonLeft), chromedp.MouseEvent(chromedp.MouseMoved, left, y, chromedp.ButtonLeft),
		chromedp.MouseEvent(chromedp.MouseReleased, left, y, chromedp.ButtonLeft))
	t.want(inSight, "events 12 to 22.")
	t.want(textOf(".readout"), "Event 12 of 22") // a drag chooses nothing

	t.click(`.flame [title$="weights"]`)
	t.want(`document.activeElement.style.width + `+textOf(chosen), "100%20MiB: weights")
	t.click(`.row [title*="stitched"]`)
	t.want(textOf(".map .chosen"), "31MiB live at 0x7f8000000000\n\nstitched from 2 pieces: this one has 16MiB")
	t.want(textOf(".map .chosen"), "main.main serve/main.go:31")
}

func keyboard(t tab) {
	t.open(700, t.read(ours))
	t.want(`[document.documentElement, ...document.querySelectorAll("section, .scroll")].filter(e => e.scrollWidth > e.clientWidth).length + " cut off"`, "0 cut off")
	t.tabTo(".verdict summary")
	t.press(kb.Enter)
	t.want(`document.querySelector("details[open]").textContent`, "(layer.go:140)")

	t.tabTo("select")
	t.press("p")
	t.want(textOf(".moment button"), "pool 0|pool 1 (kv)|pool 3 (warmup)|pool 2 (decode)")
	t.tabTo(".chart")
	t.press("p" + kb.ArrowLeft)
	t.want(textOf(".readout"), "Event 11 of 22")
	before := eval[string](t, pixelsNow)
	t.press(kb.ArrowDown)
	t.want(textOf(chosen), "9MiB: logits")
	if eval[string](t, pixelsNow) == before {
		t.Error("the chosen band looks as it did")
	}
	t.press("+")
	t.want(inSight, "events 5 to 17.")
	t.do(chromedp.KeyEvent(kb.ArrowLeft, chromedp.KeyModifiers(chromedp.ModifierShift)))
	t.want(inSight, "events 3 to 15.")
	t.press("f")
	t.want(textOf(chosen), "The failed request, for 2GiB")
	t.want(inSight, "to 22.")

	t.tabTo(".moment button")
	t.press(kb.ArrowDown + kb.Enter)
	t.want(textOf(chosen), "16MiB: kv cache")
	t.tabTo(".flame button")
	t.press(kb.End + kb.Enter)
	t.want(textOf(chosen), "16MiB: kv cache")
	t.tabTo(".blocks button")
	t.press(kb.ArrowRight)
	t.want(textOf(".map .chosen"), "12MiB free at 0x7f0001400000")
}

func namesStayText(t tab) {
	const name = `"'></script><u id="markup">{{.}}&amp;</u>`
	snap := t.read(ours)
	snap.Source, snap.Device.Name, snap.Device.Processes[0].Name, snap.Pools[1].Name, snap.Graphs[0].Name = name, name, name, name, name
	snap.Sites[1] = snapshot.Site{Label: name, Frames: []snapshot.Frame{{Function: name, File: name}}}
	t.open(wide, snap)
	t.click(".row .live")
	t.click(".moment tr:nth-child(2) button")
	t.want(`document.querySelector("u")`, "null")
	for _, selector := range []string{"h1", ".source", ".verdict", ".moment", ".flame", chosen, ".map .stack", ".pools", ".obstacles", ".graphs", ".outside"} {
		t.want(textOf(selector), name)
	}
}

func deepStack(t tab) {
	snap := t.read(ours)
	snap.Sites[2].Frames = append(slices.Repeat([]snapshot.Frame{{Function: "at::native::add(at::Tensor const&)", File: "??"}}, 116), snapshot.Frame{Function: "step", File: "train.py", Line: 7})
	t.open(wide, snap)
	t.click(".moment button")
	t.want(textOf(chosen), "31MiB: step (train.py:7)")
	t.want(`(frames => frames.length + " " + frames[116].innerText)(document.querySelectorAll(".timeline .stack:last-child li"))`, "117 step train.py:7")
}

// sizesAgree keeps the script's spelling of sizes the same as Go's.
func sizesAgree(t tab) {
	snap := &snapshot.Snapshot{Pools: []snapshot.Pool{{}}}
	var want []string
	for i, size := range []int64{1 << 50, 5<<30 + 1<<27, 1<<30 - 1, 1000 * mib, 100*mib - 1000, 10*mib - 1, 1152, 1024, 1023, 1} {
		addr := uint64(i+1) << 52
		snap.Segments = append(snap.Segments, snapshot.Segment{Addr: addr, Size: size, Reserved: size, Blocks: []snapshot.Block{
			{Addr: addr, Size: size, Requested: size, State: snapshot.Live},
		}})
		want = append(want, report.Size(size))
	}
	t.open(wide, snap)
	t.want(textOf(".moment td:first-child"), strings.Join(want, "|"))
	t.click(".moment tr:last-child button")
	t.want(textOf(chosen), fmt.Sprintf("at %#x,", snap.Segments[9].Addr))
}

func noHistory(t tab) {
	snap := t.read(ours)
	snap.History = nil
	t.open(wide, snap, &snapshot.Snapshot{Device: snapshot.Device{Index: 1}})
	t.want(textOf(".readout"), "At the snapshot: 78.3MiB live, 198MiB reserved|At the snapshot: 0B live")
	t.want(textOf(".flame button"), "78.3MiB all|60.3MiB main.main")
}

func steps(t tab) {
	snap := t.read(ours)
	const overlayNow = `document.querySelector(".overlay").toDataURL()`
	t.open(wide, snap)
	unmarked := eval[string](t, overlayNow)
	snap.Steps = []int{5, 11}
	t.open(wide, snap)
	if eval[string](t, overlayNow) == unmarked {
		t.Error("the steps are not drawn")
	}
	t.tabTo(".chart")
	t.press("p" + kb.ArrowLeft)
	t.want(textOf(".readout"), "end of step 2")
}

func spike(t tab) {
	snap := t.read(theirs)
	snap.History = slices.Repeat([]snapshot.Event{{Action: snapshot.Alloc, Size: mib}, {Action: snapshot.Free, Size: mib}}, 100_000)
	snap.History[70_000].Size, snap.History[70_001].Size = 400*mib, 400*mib
	t.open(wide, snap)
	t.want(textOf(".readout"), "Event 70,001 of 200,000")
	// Near the top, one column of pixels has the spike, and all others what is reserved.
	t.want(`(c => Object.values(Object.groupBy(new Uint32Array(c.getContext("2d").getImageData(0, c.height / 5, c.width, 1).data.buffer), String))
		.filter(same => same.length === 1).length + " spike")(document.querySelector(".bands"))`, "1 spike")
}

// withBuffers returns a snapshot that has one live buffer for each site.
func withBuffers(size func(i int) int64, sites ...snapshot.Site) *snapshot.Snapshot {
	seg := snapshot.Segment{Addr: 1 << 30}
	for i := range sites {
		seg.Blocks = append(seg.Blocks, snapshot.Block{Addr: seg.Addr + uint64(seg.Size), Size: size(i), Requested: size(i), State: snapshot.Live, Site: snapshot.SiteID(i + 1)})
		seg.Size, seg.Reserved = seg.Size+size(i), seg.Size+size(i)
	}
	return &snapshot.Snapshot{Pools: []snapshot.Pool{{}}, Segments: []snapshot.Segment{seg}, Sites: append([]snapshot.Site{{}}, sites...)}
}

func smallBoxes(t tab) {
	sites := []snapshot.Site{{Label: "weights"}}
	for i := range 600 {
		sites = append(sites, snapshot.Site{Label: fmt.Sprint("layer ", i)})
	}
	const titles, other = `[...document.querySelectorAll(".flame button")].map(b => b.title).join("|") + "."`, `.flame [title*="other"]:last-child`
	t.open(wide, withBuffers(func(i int) int64 { return mib * max(1, 300*int64(1-i)) }, sites...))
	t.want(titles, "900MiB all|300MiB weights|600MiB other (600 calls).")
	t.want(fmt.Sprintf("document.querySelector(%q).style.width", other), "66.66")
	t.click(other)
	t.want(titles, "900MiB all|600MiB other (600 calls)|1MiB layer 0|1MiB layer 1|")
	t.want(titles, "|1MiB layer 99|500MiB other (500 calls).")
	t.want("document.activeElement.title", "600MiB other")
	t.click(other)
	t.want(titles, "900MiB all|500MiB other (500 calls)|1MiB layer 100|")
	t.click(".flame button")
	t.want(titles, "900MiB all|300MiB weights|600MiB other (600 calls).")
}

func underJupyter(t tab) {
	calls := func(count int, function, file string) []snapshot.Frame {
		return slices.Repeat([]snapshot.Frame{{Function: function, File: file, Line: 1}}, count)
	}
	const packages = "/usr/lib/python3.11/site-packages/"
	kernel := slices.Concat(calls(9, "run_cell", packages+"IPython/shell.py"), calls(10, "run_forever", "/usr/lib/python3.11/asyncio/base_events.py"))
	notebook := slices.Concat(calls(3, "attend", packages+"models/bert.py"), calls(1, "training_step", "/home/me/model.py"),
		calls(15, "fit", packages+"trainer/loop.py"), calls(1, "<module>", "/tmp/ipykernel_7/42.py"), kernel)
	t.open(wide, withBuffers(func(int) int64 { return mib }, snapshot.Site{Frames: notebook}), withBuffers(func(int) int64 { return mib }, snapshot.Site{Frames: kernel}))
	t.want(textOf("#device-0 .flame button"), "1MiB all|1MiB <module> (42.py:1)|1MiB fit (loop.py:1), and 14 more library calls|1MiB training_step (model.py:1)"+
		strings.Repeat("|1MiB attend (bert.py:1)", 3))
	t.want(`document.querySelectorAll("#device-1 .flame button").length + " rows"`, "20 rows") // with no call of the user's, all stay
	t.click("#device-0 .flame button")
	t.want(`document.querySelectorAll("#device-0 .timeline .stack li").length + " frames"`, "39 frames")
}

func served(t tab) {
	var taken atomic.Int64
	handler := report.Handler(func() *snapshot.Snapshot { return &snapshot.Snapshot{Source: fmt.Sprint("snapshot ", taken.Add(1))} })
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		page := httptest.NewRecorder()
		handler.ServeHTTP(page, r)
		// This script runs before the page's module, and lets the test be the page's clock.
		_, _ = io.WriteString(w, page.Body.String()+"<script>intervals = []; setInterval = (tick) => intervals.push(tick)</script>")
	}))
	defer server.Close()
	t.visit(server.URL)
	t.click(".verdict h2")
	t.want(`intervals.forEach(tick => tick()) ?? document.querySelector("nav input").checked`, "false")
	t.click("nav input")
	t.want(textOf(".source"), "snapshot 1")
	t.want(`setTimeout(intervals[0]) > 0`, "true")
	for text := ""; text != "snapshot 2" && t.ctx.Err() == nil; { // a script fails while the page is being replaced
		text, _ = chromedp.Run(t.ctx, chromedp.Evaluate[string](textOf(".source")))
	}
	if got := taken.Load(); got != 2 {
		t.Errorf("the page took %d snapshots, want 2", got)
	}
	t.open(wide, t.read(ours))
	t.want(`document.querySelector("nav input")`, "null") // a file has nothing to refresh
}
