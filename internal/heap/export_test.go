package heap

// Families returns how many families of donors the heap remembers.
func (st *State) Families() int { return len(st.families) }
