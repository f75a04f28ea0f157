package place

import (
	"errors"
	"math"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
)

// When the device is full, a buffer may spill: it is stitched from the device's last free pages and
// from pages in the host's memory. Its mapping is kept like any other, so a step that spills the
// same way again makes no driver call. Once the device has no page left, later buffers lie wholly
// on the host, where they are placed by the same rules as on the device.

// hostSlack is how much extra host memory a buffer may take, if that lets it reuse a kept mapping.
const hostSlack = 16 << 20

// hostZone returns the lowest unit at which host pages are mapped. It lies beyond the device's
// pages, where host pages would cut long holes in two.
func hostZone(r *pages.Range) int { return pages.UnitsFor(r.FirstExtent().Size) }

// onHost reports whether a run starts with a host page.
func (s *Mappings) onHost(run pages.Run) bool { return s.Range.Host().Has(run.Start) }

// Spill serves a tight job for which the device has too little memory. The job gets every free page
// of the device, room bytes of new device pages from job.Source, and the rest from host. If Spill
// fails, the arena's buffers are as they were.
func (r *Region) Spill(job Job, room int64, host pages.Source) (arena.Ref, error) {
	if j := &job; j.Class() == blocks.Large {
		j.Step = unit
		r.free.reset(r.Range, j)
		r.free.addHoles(r.Range, j, blocks.Large)
		r.free.addHoles(r.Range, j, blocks.Small)
		r.free.listRuns(r.Range, j)
		if p, units := r.plan(j), int(max(0, room)/unit); len(p.whole) > 0 || units > 0 {
			return r.spillPart(j, p, max(0, p.growth-units), host)
		}
	}
	j := Job{Request: job.Request, Arena: job.Arena, Source: host}
	j.OnHost = true
	if ref := j.Arena.Serve(j.Request); ref != 0 {
		return ref, nil
	}
	ref, err := r.placeOrdinary(&j)
	if j.Tight = true; errors.Is(err, pages.ErrHostFull) {
		return r.placeOrdinary(&j)
	}
	return ref, err
}

// spillPart serves a job by plan p, but uses host pages for the given number of units of the plan's growth.
func (r *Region) spillPart(j *Job, p plan, units int, host pages.Source) (arena.Ref, error) {
	for run := range r.Range.IdleHost(nil).Runs() {
		r.free.units.Add(run)
	}
	r.free.addHoles(r.Range, j, blocks.Host)
	j.mostOnHost = position(units) + hostSlack
	if m, offset := r.find(r.free, j); m != nil {
		return r.stitched(j, m, offset)
	}
	p.growth -= units
	for run := range r.free.units.Within(r.Range.Host(), nil).Runs() {
		if run.End = min(run.End, run.Start+units); run.Len() > 0 {
			p.whole, units = append(p.whole, run), units-run.Len()
		}
	}
	if units > 0 {
		run, err := r.Range.Vacancy(units, hostZone(r.Range))
		if err == nil {
			_, err = r.Range.Back([]pages.Run{run}, unit, host)
		}
		if err != nil {
			return 0, err
		}
		p.whole = append(p.whole, run)
	}
	r.makeRoom(p.units()) // a tight job adds its mapping even if that exceeds the bounds
	return r.stitchAnew(j, p)
}

// bytesOnHost returns how many bytes of a buffer at an offset in a mapping would lie on the host. A
// wake can leave one of the mapping's runs with both host and device pages. No single block can
// cover such a run, so the result is then math.MaxInt64, which rules the mapping out.
func (s *Mappings) bytesOnHost(m *mapping, offset, size int64) (bytes int64) {
	if slices.ContainsFunc(m.runs, func(run pages.Run) bool { return s.Range.Host().Count(run)%run.Len() != 0 }) {
		return math.MaxInt64
	}
	var start int64
	for _, run := range m.runs {
		if s.onHost(run) {
			bytes += max(0, min(start+run.Size(), offset+size)-max(start, offset))
		}
		start += run.Size()
	}
	return bytes
}
