package pages

import (
	"cmp"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/segments"
)

// A slot's pages are mapped at its place in the range and at each alias.
type slot struct {
	pages   [UnitsPerPage]*Page // by the unit at which each starts
	aliases []cuda.DevicePtr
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
	// Take returns a page of each size, or none.
	Take(sizes []int64) ([]*Page, error)
	// Put takes back unmapped pages.
	Put(pages ...*Page)
}

type mapping struct {
	addr cuda.DevicePtr
	page *Page
}

func (r *Range) slot(i int) *slot {
	if i >= len(r.slots) {
		r.slots = append(r.slots, make([]slot, i+1-len(r.slots))...)
	}
	return &r.slots[i]
}

// Bindings returns the pages that lie wholly within a set of units, in order.
func (r *Range) Bindings(within Units) (bindings []Binding) {
	for run := range within.RunsIn(Run{0, len(r.slots) * UnitsPerPage}) {
		for unit := run.Start; unit < run.End; unit++ {
			b := Binding{unit, r.slots[unit/UnitsPerPage].pages[unit%UnitsPerPage]}
			if b.Page != nil && b.Run().End <= run.End {
				bindings = append(bindings, b)
			}
		}
	}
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

// Back gives a page to each unit of runs that has none, and returns the new
// bindings. Slots get full pages where they can, unless exact is set and that
// would back units outside runs.
func (r *Range) Back(runs []Run, exact bool, source Source) ([]Binding, error) {
	var bindings []Binding
	var sizes []int64
	for _, run := range runs {
		for i := run.Start / UnitsPerPage; i*UnitsPerPage < run.End; i++ {
			whole, part := SlotRun(i), SlotRun(i).Overlap(run)
			if r.Backed.Count(whole) == 0 && (!exact || part == whole) {
				bindings, sizes = append(bindings, Binding{Unit: whole.Start}), append(sizes, PageSize)
				continue
			}
			for unit := part.Start; unit < part.End; unit++ {
				if !r.Backed.Has(unit) {
					bindings, sizes = append(bindings, Binding{Unit: unit}), append(sizes, UnitSize)
				}
			}
		}
	}
	return bindings, r.Fill(bindings, sizes, source)
}

// Fill completes bindings with pages of the given sizes from source, and binds
// all of them or none.
func (r *Range) Fill(bindings []Binding, sizes []int64, source Source) error {
	if len(bindings) == 0 {
		return nil
	}
	pages, err := source.Take(sizes)
	if err != nil {
		return err
	}
	for i, p := range pages {
		bindings[i].Page = p
	}
	if err = r.Bind(bindings); err != nil {
		source.Put(pages...)
	}
	return err
}

// Bind maps all of bindings, at every address of their slots, or none.
func (r *Range) Bind(bindings []Binding) error {
	if err := r.mapAll(r.everywhere(bindings)); err != nil {
		return err
	}
	for _, b := range bindings {
		r.slot(b.Unit / UnitsPerPage).pages[b.Unit%UnitsPerPage] = b.Page
		r.Backed.Add(b.Run())
	}
	return nil
}

// Unbind unmaps pages from every address of their slots. All work that used
// them here must have finished.
func (r *Range) Unbind(bindings []Binding) {
	r.Unmap(bindings)
	for _, b := range bindings {
		r.slots[b.Unit/UnitsPerPage].pages[b.Unit%UnitsPerPage] = nil
		r.Backed.Remove(b.Run())
	}
}

// Unmap is Unbind for pages that are about to be suspended: they keep their
// places, and Bind maps them again.
func (r *Range) Unmap(bindings []Binding) { r.unmapAll(r.everywhere(bindings)) }

func (r *Range) everywhere(bindings []Binding) []mapping {
	mappings := make([]mapping, 0, len(bindings))
	for _, b := range bindings {
		if b.Page.suspended() {
			continue
		}
		mappings = append(mappings, mapping{r.Span(b.Run()).Addr, b.Page})
		for _, alias := range r.slot(b.Unit / UnitsPerPage).aliases {
			mappings = append(mappings, mapping{alias.Add(int64(b.Unit%UnitsPerPage) * UnitSize), b.Page})
		}
	}
	slices.SortFunc(mappings, func(a, b mapping) int { return cmp.Compare(a.addr, b.addr) })
	return mappings
}

// Alias maps slots a second time, side by side from addr.
func (r *Range) Alias(addr cuda.DevicePtr, slots []int) error {
	if err := r.mapAll(r.sideBySide(addr, slots)); err != nil {
		return err
	}
	for n, i := range slots {
		r.slots[i].aliases = append(r.slots[i].aliases, addr.Add(int64(n)*PageSize))
	}
	return nil
}

// Unalias undoes Alias, or its last part. All work that used those addresses
// must have finished.
func (r *Range) Unalias(addr cuda.DevicePtr, slots []int) {
	r.unmapAll(r.sideBySide(addr, slots))
	for n, i := range slots {
		alias := addr.Add(int64(n) * PageSize)
		r.slots[i].aliases = slices.DeleteFunc(r.slots[i].aliases, func(a cuda.DevicePtr) bool { return a == alias })
	}
}

func (r *Range) sideBySide(addr cuda.DevicePtr, slots []int) (mappings []mapping) {
	for n, i := range slots {
		for unit, page := range r.slots[i].pages {
			if page != nil && !page.suspended() {
				mappings = append(mappings, mapping{addr.Add(int64(n)*PageSize + int64(unit)*UnitSize), page})
			}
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
