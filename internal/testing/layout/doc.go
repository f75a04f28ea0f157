// Package layout has only tests. They check the module as a whole: which package
// imports which, what a program links, and that each way of installing it works.
package layout
