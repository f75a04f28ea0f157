package pages

import (
	"cmp"
	"iter"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/segments"
)

// A slot holds the state of one unit of a range.
type slot struct {
	Binding // the page that covers the unit, if any
	// aliases are the unit's other addresses, in stitched mappings. Any page that covers the unit
	// is mapped there too.
	aliases []cuda.DevicePtr
	// tail is the number of bytes that the last buffer to end in this unit left unused. It is set
	// only on intact pages.
	tail int64
}

// slotsPerChunk is how many slots are allocated at a time. A page far into the range thus needs no
// slots for the units before it.
const slotsPerChunk = 64

// slot returns the slot of a unit that has had a page.
func (r *Range) slot(unit int) *slot { return &r.slots[unit/slotsPerChunk][unit%slotsPerChunk] }

func (r *Range) makeSlots(run Run) {
	for chunk := run.Start / slotsPerChunk; chunk*slotsPerChunk < run.End; chunk++ {
		r.slots = append(r.slots, make([]*[slotsPerChunk]slot, max(0, chunk+1-len(r.slots)))...)
		if r.slots[chunk] == nil {
			r.slots[chunk] = new([slotsPerChunk]slot)
		}
	}
}

// Binding is a page and the unit at which it starts.
type Binding struct {
	Unit int
	Page *Page
}

// Run returns the units that the page covers.
func (b Binding) Run() Run { return Run{b.Unit, b.Unit + int(b.Page.Size/UnitSize)} }

// Source is where a range gets its pages.
type Source interface {
	// Take returns pages for each of lengths in turn, or no pages on an error. The first few pages
	// add up to lengths[0], the next few to lengths[1], and so on. The source chooses their sizes,
	// and creates no page above largest.
	Take(lengths []int64, largest int64) ([]*Page, error)
	// Put takes back unmapped pages.
	Put(pages ...*Page)
}

type mapping struct {
	addr cuda.DevicePtr
	page *Page
}

// PageAt returns the units of the page that covers a backed unit.
func (r *Range) PageAt(unit int) Run { return r.slot(unit).Run() }

// PageUnder returns the page at a backed address.
func (r *Range) PageUnder(p cuda.DevicePtr) *Page { return r.slot(int(r.Position(p) / UnitSize)).Page }

// Inner returns the whole pages within a run of backed units, with a length of 0 or
// less if there are none.
func (r *Range) Inner(run Run) Run {
	if run.Len() <= 0 {
		return run
	}
	if first := r.PageAt(run.Start); first.Start < run.Start {
		run.Start = first.End
	}
	if last := r.PageAt(run.End - 1); last.End > run.End {
		run.End = last.Start
	}
	return run
}

// Outer widens a run to the ends of the pages that it touches.
func (r *Range) Outer(run Run) Run {
	if r.backed.Has(run.Start) {
		run.Start = r.PageAt(run.Start).Start
	}
	if r.backed.Has(run.End - 1) {
		run.End = r.PageAt(run.End - 1).End
	}
	return run
}

// InnerSpan is Inner for a span of whole units. It is empty if it has no whole page.
func (r *Range) InnerSpan(span segments.Span) segments.Span {
	if run := r.Inner(r.Run(span)); run.Len() > 0 {
		return r.Span(run)
	}
	return segments.Span{}
}

// Bindings returns the pages that lie wholly within a set of units, in order.
func (r *Range) Bindings(within Units) (bindings []Binding) {
	for run := range within.RunsIn(Run{0, r.used}) {
		bindings = r.AppendBindings(bindings, run)
	}
	return bindings
}

// AppendBindings appends the pages that lie wholly within a run, in order.
func (r *Range) AppendBindings(bindings []Binding, within Run) []Binding {
	for unit := within.Start; unit < within.End; unit++ {
		if !r.backed.Has(unit) {
			continue
		}
		if b := r.slot(unit).Binding; b.Unit == unit && b.Run().End <= within.End {
			bindings = append(bindings, b)
		}
	}
	return bindings
}

// LastIdle returns pages that have no owned unit, in address order. It picks them from the top of
// the range down, until they add up to at least bytes or run out.
func (r *Range) LastIdle(bytes int64) (bindings []Binding) {
	for unit := r.idle.Before(r.used); bytes > 0 && unit >= 0; {
		b := r.slot(unit).Binding
		if run := b.Run(); r.owned.Count(run) == 0 {
			bindings, bytes = append(bindings, b), bytes-b.Page.Size
		}
		unit = r.idle.Before(b.Unit)
	}
	slices.Reverse(bindings)
	return bindings
}

// Pages returns the page of each binding.
func Pages(bindings []Binding) []*Page {
	pages := make([]*Page, len(bindings))
	for i, b := range bindings {
		pages[i] = b.Page
	}
	return pages
}

// Covered returns the units of all bindings.
func Covered(bindings []Binding) (units Units) {
	for _, b := range bindings {
		units.Add(b.Run())
	}
	return units
}

// Back maps new pages from source under runs that have none, and returns the new bindings. On an
// error it backs no run. No page crosses from one run to another.
func (r *Range) Back(runs []Run, largest int64, source Source) ([]Binding, error) {
	if len(runs) == 0 {
		return nil, nil
	}
	lengths := make([]int64, len(runs))
	for i, run := range runs {
		lengths[i] = run.Size()
	}
	pages, err := source.Take(lengths, largest)
	if err != nil {
		return nil, err
	}
	bindings := make([]Binding, 0, len(pages))
	for _, run := range runs {
		for unit := run.Start; unit < run.End; unit = bindings[len(bindings)-1].Run().End {
			bindings = append(bindings, Binding{unit, pages[len(bindings)]})
		}
	}
	if err := r.Bind(bindings); err != nil {
		source.Put(pages...)
		return nil, err
	}
	return bindings, nil
}

// Bind maps each binding's page at its units, and at their aliases. On an error it maps none.
func (r *Range) Bind(bindings []Binding) error {
	for _, b := range bindings {
		r.makeSlots(b.Run())
	}
	if err := r.mapAll(r.everywhere(bindings)); err != nil {
		return err
	}
	for _, b := range bindings {
		run := b.Run()
		for unit := run.Start; unit < run.End; unit++ {
			r.slot(unit).Binding = b
		}
		r.backed.Add(run)
		if run.Len() == 1 {
			r.fine.Add(run)
		}
		if r.host.Remove(run); b.Page.onHost { // a wake may have brought the page to the device
			r.host.Add(run)
		}
		r.vacant.Remove(run)
		r.dormant.Remove(run)
		r.used = max(r.used, run.End)
		r.noteIdle(run)
	}
	return nil
}

// Unbind unmaps pages from every address of their units. All work that used them
// here must have finished.
func (r *Range) Unbind(bindings []Binding) {
	r.Unmap(bindings)
	for _, b := range bindings {
		run := b.Run()
		for unit := run.Start; unit < run.End; unit++ {
			r.slot(unit).Binding = Binding{}
		}
		r.backed.Remove(run)
		r.fine.Remove(run)
		r.host.Remove(run)
		r.dormant.Remove(run)
		r.AllowSplit(run)
		r.vacant.Add(run)
		r.noteIdle(run)
	}
}

// Unmap is Unbind for pages that are about to be suspended. The range remembers their places, and
// Bind maps them again.
func (r *Range) Unmap(bindings []Binding) { r.unmapAll(r.everywhere(bindings)) }

func (r *Range) everywhere(bindings []Binding) []mapping {
	mappings := make([]mapping, 0, len(bindings))
	for _, b := range bindings {
		if b.Page.suspended() {
			continue
		}
		mappings = append(mappings, mapping{r.Span(b.Run()).Addr, b.Page})
		for _, alias := range r.slot(b.Unit).aliases {
			mappings = append(mappings, mapping{alias, b.Page})
		}
	}
	slices.SortFunc(mappings, func(a, b mapping) int { return cmp.Compare(a.addr, b.addr) })
	return mappings
}

// Alias maps runs of whole pages a second time, side by side from addr. If one of those pages is
// later replaced, the new page must not reach outside the run.
func (r *Range) Alias(addr cuda.DevicePtr, runs []Run) error {
	if err := r.mapAll(r.sideBySide(addr, runs)); err != nil {
		return err
	}
	for unit, alias := range aliasesOf(addr, runs) {
		r.slot(unit).aliases = append(r.slot(unit).aliases, alias)
	}
	return nil
}

// Unalias undoes all or part of an Alias. All work that used those addresses must have finished.
func (r *Range) Unalias(addr cuda.DevicePtr, runs []Run) {
	r.unmapAll(r.sideBySide(addr, runs))
	for unit, alias := range aliasesOf(addr, runs) {
		r.slot(unit).aliases = slices.DeleteFunc(r.slot(unit).aliases, func(a cuda.DevicePtr) bool { return a == alias })
	}
}

// aliasesOf yields each unit of runs, with its address when they lie side by side from addr.
func aliasesOf(addr cuda.DevicePtr, runs []Run) iter.Seq2[int, cuda.DevicePtr] {
	return func(yield func(int, cuda.DevicePtr) bool) {
		at := addr
		for _, run := range runs {
			for unit := run.Start; unit < run.End; unit++ {
				if !yield(unit, at) {
					return
				}
				at = at.Add(UnitSize)
			}
		}
	}
}

func (r *Range) sideBySide(addr cuda.DevicePtr, runs []Run) (mappings []mapping) {
	for unit, alias := range aliasesOf(addr, runs) {
		if b := r.slot(unit).Binding; b.Page != nil && b.Unit == unit && !b.Page.suspended() && !r.dormant.Has(unit) {
			mappings = append(mappings, mapping{alias, b.Page})
		}
	}
	return mappings
}

// spans joins adjacent mappings, so that one driver call serves them all.
func spans(mappings []mapping) (joined []segments.Span) {
	for _, m := range mappings {
		if n := len(joined); n > 0 && joined[n-1].End() == m.addr {
			joined[n-1].Size += m.page.Size
		} else {
			joined = append(joined, segments.Span{Addr: m.addr, Size: m.page.Size})
		}
	}
	return joined
}

func (r *Range) mapAll(mappings []mapping) error {
	mapped := 0
	err := r.device.Do(func() error {
		for _, m := range mappings {
			if err := r.device.Driver.MemMap(m.addr, m.page.Size, m.page.handle); err != nil {
				return err
			}
			mapped++
		}
		for _, span := range spans(mappings) {
			if err := r.device.Driver.MemSetAccess(span.Addr, span.Size, r.access); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		r.unmapAll(mappings[:mapped])
	}
	return driverError("map pages", err)
}

func (r *Range) unmapAll(mappings []mapping) {
	for _, span := range spans(mappings) {
		r.device.Undo(func() error { return r.device.Driver.MemUnmap(span.Addr, span.Size) })
	}
}
