// Package browsertest opens the report in headless Chromium. It stands apart so
// that the browser's driver stays out of the go.sum of programs that use report.
package browsertest

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/gpumem/gpumem/report"
	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/snapfile"
)

func startBrowser(t testing.TB) context.Context {
	t.Helper()
	path, err := exec.LookPath("chromium")
	if err != nil {
		t.Skip(err)
	}
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(path), chromedp.DisableGPU, chromedp.WindowSize(1280, 900),
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"), chromedp.Flag("no-sandbox", os.Geteuid() == 0))
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, options...)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx)
	t.Cleanup(cancel)
	return ctx
}

type tab struct {
	testing.TB
	ctx context.Context
}

func (t tab) do(actions ...chromedp.Action[chromedp.Void]) {
	t.Helper()
	if err := chromedp.Do(t.ctx, actions...); err != nil {
		t.Fatal(err)
	}
}

// eval returns a script's result, once the page has drawn what it was last told.
func eval[T any](t tab, script string) T {
	t.Helper()
	got, err := chromedp.Run(t.ctx, chromedp.Evaluate[T]("new Promise(requestAnimationFrame).then(() => "+script+")", chromedp.EvalAwaitPromise))
	if err != nil {
		t.Fatalf("%s: %v", script, err)
	}
	return got
}

// want checks that a script's result, as a string, has the text in it.
func (t tab) want(script, text string) {
	t.Helper()
	if got := eval[string](t, "String("+script+")"); !strings.Contains(got, text) {
		t.Errorf("%s gives %q, want %q", script, got, text)
	}
}

func (t tab) save(snaps ...*snapshot.Snapshot) (path string) {
	t.Helper()
	path = filepath.Join(t.TempDir(), "report.html")
	if err := snapfile.Save(path, report.Options{}.HTML, snaps...); err != nil {
		t.Fatal(err)
	}
	return path
}

// load shows a file, and returns the milliseconds until its chart was drawn.
func (t tab) load(path string) float64 {
	t.Helper()
	return t.visit("file://" + filepath.ToSlash(path))
}

func (t tab) visit(url string) float64 {
	t.Helper()
	t.do(chromedp.Navigate(url))
	return eval[float64](t, `new Promise(function check(done) {
		const [drawn] = performance.getEntriesByName("drawn");
		if (drawn) done(drawn.startTime); else setTimeout(check, 10, done);
	})`)
}

// open shows the report in a window of the given width, and at the test's end checks
// that it loaded nothing else and logged nothing.
func (t tab) open(width int64, snaps ...*snapshot.Snapshot) {
	t.Helper()
	messages := chromedp.Console(t.ctx)
	t.do(chromedp.EmulateViewport(width, 900))
	t.load(t.save(snaps...))
	eval[bool](t, `addEventListener("error", (event) => console.log(event.message)) ?? true`)
	t.Cleanup(func() {
		t.want(`console.log("the end") ?? performance.getEntriesByType("resource").length === 0`, "true")
		for message, err := range messages {
			if err != nil || !strings.Contains(fmt.Sprint(message), "the end") {
				t.Errorf("the console has %v, %v", message, err)
			}
			break
		}
	})
}

func (t tab) click(selector string) {
	t.Helper()
	t.do(chromedp.Click(chromedp.CSS(selector)))
}

func (t tab) press(keys string) {
	t.Helper()
	t.do(chromedp.KeyEvent(keys))
}

// tabTo presses Tab until an element that matches has the focus.
func (t tab) tabTo(selector string) {
	t.Helper()
	for range 40 {
		t.press(kb.Tab)
		if eval[bool](t, fmt.Sprintf("document.activeElement.matches(%q)", selector)) {
			return
		}
	}
	t.Fatalf("Tab does not reach %s", selector)
}

// inChart returns the point that is so far across and up the bands, from 0 to 1.
func (t tab) inChart(across, up float64) (x, y float64) {
	t.Helper()
	box := eval[[4]float64](t, `(e => (e.scrollIntoView({block: "center"}), e = e.getBoundingClientRect(), [e.left, e.bottom, e.width, e.height]))(document.querySelector(".bands"))`)
	return box[0] + across*box[2], box[1] - up*box[3]
}

func textOf(selector string) string {
	return fmt.Sprintf("[...document.querySelectorAll(%q)].map(e => e.innerText).join('|')", selector)
}

func (t tab) read(name string) *snapshot.Snapshot {
	t.Helper()
	snaps, err := snapfile.Open("../../snapshot/testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return snaps[0]
}
