package testdevice

import (
	"encoding/binary"
	"iter"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

// registerTwins gives the simulator the kernels of kernels.ptx. They work on
// one period of each run of memory, so their cost does not depend on its size.
func (d *Device) registerTwins() {
	d.Sim.Register(fillKernel, []int{8, 8, 4}, func(k *sim.Kernel) {
		if words := int64(k.Arg(1)); words > 0 {
			k.Fill(k.Ptr(0), words*wordSize, Pattern(min(words, patternWords)*wordSize, uint32(k.Arg(2))))
		}
	})
	d.Sim.Register(checkKernel, []int{8, 8, 8, 4}, func(k *sim.Kernel) {
		for r := range wordRuns(k, k.Ptr(0), int64(k.Arg(1))) {
			d.wrong.Add(r.mismatches(uint32(k.Arg(3))))
		}
	})
	d.Sim.Register(addKernel, []int{8, 8, 8, 4}, func(k *sim.Kernel) { addWords(k, k.Ptr(1)) })
	d.Sim.Register(addIndirectKernel, []int{8, 8, 8, 4}, func(k *sim.Kernel) {
		addWords(k, cuda.DevicePtr(k.Uint64(k.Ptr(1))))
	})
	d.Sim.Register(copyKernel, []int{8, 8, 8}, func(k *sim.Kernel) {
		k.Copy(k.Ptr(0), k.Ptr(1), int64(k.Arg(2))*vectorSize)
	})
}

// wordRun is count words, from word first on, that repeat period.
type wordRun struct {
	first, count int64
	period       []byte
}

func (r wordRun) periodWords() int64 { return int64(len(r.period)) / wordSize }

func (r wordRun) word(i int64) uint32 {
	return binary.LittleEndian.Uint32(r.period[i%r.periodWords()*wordSize:])
}

// wordRuns reads memory as whole words, though its runs may end inside one.
func wordRuns(k *sim.Kernel, p cuda.DevicePtr, words int64) iter.Seq[wordRun] {
	return func(yield func(wordRun) bool) {
		var start, next int64 // the run's first byte, and the first word not yet given
		for _, run := range k.Runs(p, words*wordSize) {
			end := start + run.Size
			if count := end/wordSize - next; count > 0 {
				periodWords := run.Period()
				if periodWords%wordSize == 0 {
					periodWords /= wordSize
				}
				period := make([]byte, min(periodWords, count)*wordSize)
				run.CopyTo(period, next*wordSize-start)
				if !yield(wordRun{next, count, period}) {
					return
				}
				next += count
			}
			if next*wordSize < end {
				if !yield(wordRun{next, 1, k.Read(p.Add(next*wordSize), wordSize)}) {
					return
				}
				next++
			}
			start = end
		}
	}
}

func (r wordRun) mismatches(seed uint32) (wrong uint64) {
	cycle := r.periodWords() // after which both the run and the pattern repeat
	if cycle%patternWords != 0 {
		cycle *= patternWords
	}
	for i := range min(cycle, r.count) {
		if r.word(i) != patternWord(seed, r.first+i) {
			wrong += uint64((r.count - i + cycle - 1) / cycle)
		}
	}
	return wrong
}

func addWords(k *sim.Kernel, src cuda.DevicePtr) {
	for r := range wordRuns(k, src, int64(k.Arg(2))) {
		for i := range r.periodWords() {
			binary.LittleEndian.PutUint32(r.period[i*wordSize:], r.word(i)+uint32(k.Arg(3)))
		}
		k.Fill(k.Ptr(0).Add(r.first*wordSize), r.count*wordSize, r.period)
	}
}
