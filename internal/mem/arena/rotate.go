package arena

import "math"

// PatienceFor returns how many busy streams a search may visit before it gives up, with no bound if
// all is true. An ordinary miss visits only a few, and the next miss continues from there, so the
// cost of a miss does not grow with the number of streams.
func PatienceFor(all bool) int {
	if all {
		return math.MaxInt
	}
	return 32
}

// Rotate visits the items of a queue from the front, and returns the new queue. A visited item that
// stays moves to the back, and the others are dropped. Rotate stops early after patience visits
// that were fruitless and kept their item.
func Rotate[T any](queue []T, patience int, visit func(T) (fruitful, stays bool)) []T {
	visited, kept := 0, 0
	for ; visited < len(queue) && patience > 0; visited++ {
		item := queue[visited]
		fruitful, stays := visit(item)
		if stays {
			queue[kept], kept = item, kept+1
			if !fruitful {
				patience--
			}
		}
	}
	if visited == len(queue) {
		clear(queue[kept:])
		return queue[:kept]
	}
	rest := append(queue[visited:], queue[:kept]...) //nolint:gocritic // queue's front is given up
	clear(queue[:visited])
	return rest
}
