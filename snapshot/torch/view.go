package torch

import "github.com/gpumem/gpumem/snapshot"

// Step is an event under PyTorch's name for it, such as "free_completed". As in
// PyTorch, the Addr of an "oom" is what the device had free.
type Step struct {
	snapshot.Event
	Name string
}

// View returns the segments and the history that [Write] would write, for a program
// that hands them to PyTorch itself.
func View(snap *snapshot.Snapshot) (segments []snapshot.Segment, history []Step) {
	segments = physical(snap)
	if len(snap.History) == 0 {
		return segments, nil
	}
	return segments, withDeviceFree(viewerHistory(snap.History, segments), snap)
}
