package browsertest

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/gpumem/gpumem/snapshot"
)

// churn returns a history in which the live buffers rise to so many, and then come and
// go at random. They have 2,000 stacks of 20 frames, and sizes from 512 B to 16 MiB.
func churn(events, mostLive int) *snapshot.Snapshot {
	random := rand.New(rand.NewPCG(1, 2))
	snap := &snapshot.Snapshot{Pools: []snapshot.Pool{{}}, Sites: make([]snapshot.Site, 2001)}
	for i := range snap.Sites[1:] {
		for depth := range 20 {
			frame := snapshot.Frame{Function: fmt.Sprint("model.layer", depth), File: "model/layers.go", Line: i >> depth}
			snap.Sites[i+1].Frames = append(snap.Sites[i+1].Frames, frame)
		}
	}
	var live []snapshot.Event
	for i := range events {
		e := snapshot.Event{Action: snapshot.Alloc, Addr: uint64(i+1) << 24, Size: 512 << random.IntN(16), Site: snapshot.SiteID(1 + random.IntN(1+random.IntN(2000)))}
		if len(live) < mostLive {
			live = append(live, e)
		} else {
			n := random.IntN(len(live))
			e, live[n] = live[n], live[len(live)-1]
			e.Action, live = snapshot.Free, live[:len(live)-1]
		}
		e.Time = int64(i) * 7
		snap.History = append(snap.History, e)
	}
	slices.SortFunc(live, func(a, b snapshot.Event) int { return cmp.Compare(a.Addr, b.Addr) })
	for _, e := range live {
		snap.Segments = append(snap.Segments, snapshot.Segment{Addr: e.Addr, Size: e.Size, Reserved: e.Size, Kind: snapshot.Plain, Blocks: []snapshot.Block{
			{Addr: e.Addr, Size: e.Size, Requested: e.Size, Site: e.Site, State: snapshot.Live},
		}})
	}
	return snap
}

// zoomFrames turns the wheel once a frame, in to a five-hundredth of the history and out
// again, and gives the milliseconds from each frame to the next.
const zoomFrames = `(async () => {
	const chart = document.querySelector(".chart"), box = chart.getBoundingClientRect(), frames = [];
	for (let i = 0, last = performance.now(); i < 100; i++) {
		chart.dispatchEvent(new WheelEvent("wheel", {deltaY: i < 50 ? -50 : 50, clientX: box.left + 0.6 * box.width, clientY: box.top + 100}));
		await new Promise(requestAnimationFrame);
		frames.push(-last + (last = performance.now()));
	}
	return frames;
})()`

// stepMoment gives the milliseconds from a key to the frame that has the next moment.
const stepMoment = `(async () => {
	const start = performance.now();
	document.querySelector(".chart").dispatchEvent(new KeyboardEvent("keydown", {key: "ArrowLeft"}));
	await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
	return performance.now() - start;
})()`

// BenchmarkPage reports the best of its rounds, since a browser's times are easily disturbed.
func BenchmarkPage(b *testing.B) {
	browser := startBrowser(b)
	for _, size := range []struct{ events, live int }{{100_000, 2_000}, {1_000_000, 2_000}, {1_000_000, 200_000}} {
		b.Run(fmt.Sprintf("events=%d/live=%d", size.events, size.live), func(b *testing.B) {
			t := tab{b, browser}
			path := t.save(churn(size.events, size.live))
			t.do(chromedp.EmulateViewport(wide, 900))
			times := map[string][]float64{}
			for b.Loop() {
				opened := t.load(path)
				t.inChart(0, 0)
				frames := slices.Sorted(slices.Values(eval[[]float64](t, zoomFrames)))
				for unit, ms := range map[string]float64{"ms/open": opened, "ms/median-frame": frames[50], "ms/p95-frame": frames[95], "ms/moment": eval[float64](t, stepMoment)} {
					times[unit] = append(times[unit], ms)
				}
			}
			for unit, all := range times {
				b.ReportMetric(slices.Min(all), unit)
			}
			if info, err := os.Stat(path); err == nil {
				b.ReportMetric(float64(info.Size())/1e6, "MB")
			}
		})
	}
}
