package arena

import "math"

// PatienceFor returns how many fruitless looks to take at busy streams. An ordinary miss
// takes a few, and the next goes on from there, so its cost does not grow with their number.
func PatienceFor(all bool) int {
	if all {
		return math.MaxInt
	}
	return 32
}

// Rotate visits the items of a queue from the front, until all have been visited or so
// many visits were fruitless. Those that stay go to the back.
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
