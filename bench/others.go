package main

import (
	"context"
	"errors"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/nvml"
	"github.com/gpumem/gpumem/trace"
	"github.com/gpumem/gpumem/transfer"
)

const (
	kib = 1 << 10
	gib = 1 << 30
)

// others times the calls that neither the other sections nor the packages' own
// benchmarks cover. Each figure is a median.
func (b *bench) others() error {
	const slow, quick = 5, 101
	rows := [][]string{{"Call", "Microseconds"}}
	for _, calls := range []struct {
		name    string
		repeats int
		run     func(*rig) error
	}{
		{"opening", slow, b.timeOpenAndClose}, {"importing", 1, b.timeImport}, {"collecting", slow, timeCollectGarbage},
		{"sleeping", 3, timeSleep}, {"measuring", slow, timeMeasure}, {"capturing", quick, timeCapture}, {"announcing", quick, timeAnnounce},
		{"copying", 1, b.timeCopies}, {"ending a use", 1, timeDone}, {"recording", quick, timeRecording}, {"monitoring", slow, b.timeMonitor},
	} {
		best, names := b.fastest(calls.name, func(r *rig) (err error) {
			for i := 0; i < calls.repeats && err == nil; i++ {
				err = calls.run(r)
			}
			return err
		})
		for _, name := range names {
			rows = append(rows, row(name, best[name]))
		}
	}
	return b.table("Microseconds for the other calls", rows)
}

func (b *bench) timeOpenAndClose(r *rig) error {
	for _, use := range []struct {
		closing string
		cached  int64
	}{{"`Close`, with one stream and no memory", 0}, {"`Close`, with 1 GiB cached", gib}} {
		var a *alloc.Allocator
		err := r.time("`Open`, once the process has a CUDA context", func() (err error) {
			a, err = alloc.Open(b.config())
			return err
		})
		if err != nil {
			return err
		}
		s, err := a.Stream(context.Background())
		if err == nil {
			err = allocAndFree(s, use.cached)
		}
		if err := errors.Join(err, r.time(use.closing, a.Close)); err != nil {
			return err
		}
	}
	return nil
}

func timeCollectGarbage(r *rig) error {
	return r.time("`CollectGarbage`, with a small Go heap", func() error { alloc.CollectGarbage(0); return nil })
}

func timeSleep(r *rig) error {
	pool, err := r.NewPool("weights", alloc.Sleepable())
	if err != nil {
		return err
	}
	weights, err := pool.Alloc(r.s, 256*mib)
	return errors.Join(err,
		r.time("`Sleep`, keeping 256 MiB", func() error { return pool.Sleep(context.Background(), alloc.KeepContents) }),
		r.time("`Wake`, restoring 256 MiB", pool.Wake),
		r.time("`Allocator.Sleep`, keeping 256 MiB", func() error { return errorOf(r.Sleep(context.Background())) }),
		r.time("`Allocator.Wake`, restoring 256 MiB", func() error { return r.Wake(context.Background()) }),
		weights.Free(), pool.Close())
}

// fillScratch queues the work of a small graph.
func (r *rig) fillScratch() error {
	scratch, err := r.s.Alloc(4 * mib)
	if err != nil {
		return err
	}
	return errors.Join(errorOf(transfer.Fill(r.s, scratch, uint32(1))), scratch.Free())
}

func (r *rig) captureSmallGraph(pool *capture.Pool) (*capture.Graph, error) {
	return capture.Run(context.Background(), r.s, pool, func(*capture.Scope) error { return r.fillScratch() })
}

func timeMeasure(r *rig) error {
	return r.time("`Measure` of one small graph", func() error {
		return errorOf(capture.Measure(r.Allocator, func(pool *capture.Pool) error { return errorOf(r.captureSmallGraph(pool)) }))
	})
}

func timeCapture(r *rig) error {
	pool, poolErr := capture.NewPool(r.Allocator, "graphs")
	inputs, inputsErr := r.NewPool("inputs")
	input, inputErr := inputs.Alloc(r.s, kib)
	if err := errors.Join(poolErr, inputsErr, inputErr); err != nil {
		return err
	}
	var small *capture.Graph
	var lasting, output alloc.Buffer
	err := errors.Join(
		r.time("`Reserve` of 4 MiB for a graph pool", func() error { return pool.Reserve(4 * mib) }),
		r.time("`Run` of one small graph", func() (err error) { small, err = r.captureSmallGraph(pool); return err }),
		r.time("`Sleep`, `Wake` of its pool", func() error {
			return errors.Join(pool.Sleep(context.Background(), alloc.DiscardContents), pool.Wake())
		}),
		r.time("`Graph.Close`", func() error { return small.Close() }))
	if err != nil {
		return err
	}
	declaring, err := capture.Run(context.Background(), r.s, pool, func(c *capture.Scope) (err error) {
		output, err = r.s.Alloc(kib)
		return errors.Join(err, r.fillScratch(),
			r.time("`SetName`, `Keep`, `KeepPool`, `Transient`", func() error {
				return errors.Join(c.SetName("graph"), c.Keep(input), c.KeepPool(inputs), c.Transient(output))
			}),
			r.time("`AllocLasting` that misses", func() (err error) { lasting, err = c.AllocLasting(kib); return err }))
	})
	if err != nil {
		return err
	}
	return errors.Join(output.Free(), lasting.Free(), input.Free(), declaring.Close(), pool.Close(), inputs.Close())
}

// timeAnnounce stands in for other code that captures a graph by itself.
func timeAnnounce(r *rig) error {
	pool, err := capture.NewPool(r.Allocator, "foreign")
	if err != nil {
		return err
	}
	var foreign *capture.Foreign
	if err := r.time("`Announce`", func() (err error) { foreign, err = capture.Announce(r.s, pool); return err }); err != nil {
		return err
	}
	var graph cuda.Graph
	driver := r.Driver()
	err = r.s.Do(func(raw cuda.Stream) error {
		if err := driver.StreamBeginCapture(raw, cuda.CaptureRelaxed); err != nil {
			return err
		}
		workErr := r.fillScratch()
		var endErr error
		graph, endErr = driver.StreamEndCapture(raw)
		return errors.Join(workErr, endErr)
	})
	return errors.Join(err,
		r.time("`Foreign.End` of one small graph", func() error { return foreign.End(graph) }),
		r.Do(func() error { return driver.GraphDestroy(graph) }),
		r.time("`Foreign.Close`", foreign.Close), pool.Close())
}

func (b *bench) timeCopies(r *rig) error {
	return withRig(b.config(), func(other *rig) error {
		for _, size := range []struct {
			name    string
			bytes   int64
			repeats int
		}{{"4 KiB", 4 * kib, 101}, {"1 GiB", gib, 5}} {
			src, srcErr := r.s.Alloc(size.bytes)
			dst, dstErr := r.s.Alloc(size.bytes)
			theirs, theirErr := other.s.Alloc(size.bytes)
			err := errors.Join(srcErr, dstErr, theirErr)
			untilDone := func(call string, queue func() (alloc.Event, error)) error {
				return r.time(call+" of "+size.name+", until it is done", func() error {
					done, err := queue()
					return errors.Join(err, done.Wait(context.Background()))
				})
			}
			for i := 0; i < size.repeats && err == nil; i++ {
				err = errors.Join(
					untilDone("`Fill`", func() (alloc.Event, error) { return transfer.Fill(r.s, src, uint32(1)) }),
					untilDone("`Copy`", func() (alloc.Event, error) { return transfer.Copy(r.s, dst, src) }),
					untilDone("`CopyPeer`", func() (alloc.Event, error) { return transfer.CopyPeer(other.s, theirs, r.s, src) }))
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

func timeDone(r *rig) error {
	other, err := r.Stream(context.Background())
	for i := 0; i < 101 && err == nil; i++ {
		b, allocErr := r.s.Alloc(kib)
		err = errors.Join(allocErr, errorOf(b.On(other)), r.time("`Buffer.Done` on another stream", func() error { return b.Done(other) }), b.Free())
	}
	return err
}

func timeRecording(r *rig) error {
	var recorder *trace.Recorder
	err := r.time("`trace.Record`", func() (err error) { recorder, err = trace.Record(r.Allocator, 1<<20); return err })
	for i := 0; i < 500 && err == nil; i++ {
		err = allocAndFree(r.s, kib)
	}
	if err != nil {
		return err
	}
	return r.time("`Recorder.Stop` after 1,000 calls", func() error { return errorOf(recorder.Stop()) })
}

func (b *bench) timeMonitor(r *rig) error {
	if b.Driver == "sim" {
		return nil // NVML knows nothing of the simulated device
	}
	gpu, err := b.driver.DeviceGetUUID(0)
	if err != nil {
		return err
	}
	var monitor *nvml.Monitor
	if err := r.time("`nvml.Open`", func() (err error) { monitor, err = nvml.Open(); return err }); err != nil {
		return err
	}
	return errors.Join(r.time("`Monitor.Usage`", func() error { return errorOf(monitor.Usage(gpu)) }), monitor.Close())
}
