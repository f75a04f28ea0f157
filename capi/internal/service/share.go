//go:build linux

package service

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/blocks"
)

// Pages pass between processes as file descriptors, over an abstract Unix socket.
// A share is the socket's name and a secret token, with a space between them. The
// importer sends the token, and gets a byte that carries a descriptor for each page,
// and then an offer.
const (
	socketPrefix = "@gpumem-"
	pageByte     = 'p'
	// sharePatience bounds an exchange, since the other process may be stopped.
	sharePatience = time.Minute
)

// An offer is alloc.Pages without the files, or why there are none.
type offer struct {
	Sizes        []int64
	Offset, Size int64
	Refusal      string
}

// sharing is the exporter's socket and the imports.
type sharing struct {
	mu       sync.Mutex // a leaf
	closed   bool
	listener *net.UnixListener
	secret   string // set with listener
	imports  map[cuda.DevicePtr]imported
}

func (sh *sharing) locked(f func() error) error {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	if sh.closed {
		return alloc.ErrClosed
	}
	return f()
}

func (sh *sharing) close() (err error) {
	sh.mu.Lock()
	sh.closed = true // so nothing changes any more
	sh.mu.Unlock()
	if sh.listener != nil {
		err = closeListener(sh.listener)
	}
	for _, m := range sh.imports {
		err = errors.Join(err, m.close())
	}
	return err
}

// token names one life of a buffer: it is the address, and a signature that no later buffer there has.
func (sh *sharing) token(b heap.Buffer) (token string, err error) {
	err = b.With(func(c *heap.Cache, i blocks.Index) error {
		signature := hmac.New(sha256.New, []byte(sh.secret))
		_, err := fmt.Fprint(signature, b.Heap().Device.Ordinal, c.LifeOf(i), b.Addr())
		token = fmt.Sprintf("%x.%x", uint64(b.Addr()), signature.Sum(nil)[:16])
		return err
	})
	return token, err
}

// Share returns the text by which another process can import the buffer at p.
func (s *Service) Share(p cuda.DevicePtr) (string, error) {
	b, _, err := s.find(p)
	if err != nil {
		return "", err
	}
	if b.Pool().Plain {
		return "", fmt.Errorf("%w: the buffer is in a plain segment, which has no pages to share; CUDA's own IPC handles work for it", alloc.ErrUnsupported)
	}
	sh := &s.sharing
	err = sh.locked(func() (err error) {
		if sh.listener == nil {
			if sh.listener, err = listen(socketPrefix + rand.Text()); err != nil {
				return fmt.Errorf("gpumem: share a buffer: %w", err)
			}
			sh.secret = rand.Text()
			go s.serveImporters(sh.listener)
		}
		return nil
	})
	if err != nil {
		return "", err
	}
	token, err := sh.token(b)
	return sh.listener.Addr().String() + " " + token, err
}

// redeem returns the buffer of a token.
func (s *Service) redeem(token []byte) (alloc.Buffer, error) {
	address, _, _ := strings.Cut(string(token), ".")
	p, _ := strconv.ParseUint(address, 16, 64) // no buffer is at 0
	if b, _, err := s.find(cuda.DevicePtr(p)); err == nil {
		if right, err := s.sharing.token(b); err == nil && hmac.Equal(token, []byte(right)) {
			return alloc.Buffer(b), nil
		}
	}
	return alloc.Buffer{}, errors.New("the buffer has been freed")
}

func (s *Service) serveImporters(listener *net.UnixListener) {
	for {
		conn, err := listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil { // out of descriptors, for now
			time.Sleep(10 * time.Millisecond)
			continue
		}
		go func() {
			defer func() { _ = conn.Close() }()
			o, err := s.sendPages(conn)
			if err != nil {
				o.Refusal = err.Error()
			}
			_ = json.NewEncoder(conn).Encode(o) // if that fails, the importer says so
		}()
	}
}

func (s *Service) sendPages(conn *net.UnixConn) (offer, error) {
	if err := conn.SetDeadline(time.Now().Add(sharePatience)); err != nil {
		return offer{}, err
	}
	token, err := io.ReadAll(io.LimitReader(conn, 64))
	if err != nil {
		return offer{}, err
	}
	b, err := s.redeem(token)
	if err != nil {
		return offer{}, err
	}
	pages, err := b.ExportPages()
	defer func() { report(pages.Close()) }()
	for i := 0; i < len(pages.Files) && err == nil; i++ {
		_, _, err = conn.WriteMsgUnix([]byte{pageByte}, unix.UnixRights(int(pages.Files[i].Fd())), nil)
	}
	return offer{Sizes: pages.Sizes, Offset: pages.Offset, Size: pages.Size}, err
}

// receivePages fills in pages, whose files the caller closes even after an error.
func receivePages(socket, token string, pages *alloc.Pages) error {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: socket})
	if err != nil {
		return fmt.Errorf("its process has ended, or is in another network namespace: %w", err)
	}
	defer func() { _ = conn.Close() }()
	_, err = io.WriteString(conn, token)
	if err := errors.Join(err, conn.CloseWrite(), conn.SetDeadline(time.Now().Add(sharePatience))); err != nil {
		return err
	}
	first, control := make([]byte, 1), make([]byte, unix.CmsgSpace(4))
	for {
		_, n, _, _, err := conn.ReadMsgUnix(first, control)
		if err != nil {
			return err
		}
		if first[0] != pageByte {
			break
		}
		messages, err := unix.ParseSocketControlMessage(control[:n])
		if err != nil || len(messages) != 1 {
			return errors.Join(errors.New("a page came without its descriptor: too many files may be open"), err)
		}
		descriptors, err := unix.ParseUnixRights(&messages[0])
		if err != nil {
			return err
		}
		for _, fd := range descriptors {
			pages.Files = append(pages.Files, os.NewFile(uintptr(fd), "page"))
		}
	}
	var o offer
	if err := json.NewDecoder(io.MultiReader(strings.NewReader(string(first)), conn)).Decode(&o); err != nil {
		return err
	}
	if o.Refusal != "" {
		return errors.New(o.Refusal)
	}
	pages.Sizes, pages.Offset, pages.Size = o.Sizes, o.Offset, o.Size
	return nil
}

type imported struct {
	*alloc.Import
	device *device
}

// OpenImport maps a buffer that another process has shared.
func (s *Service) OpenImport(ordinal cuda.Device, share string) (cuda.DevicePtr, error) {
	socket, token, _ := strings.Cut(share, " ")
	if !strings.HasPrefix(socket, socketPrefix) {
		return 0, fmt.Errorf("%w: that is not a share of gpumem's", alloc.ErrInvalid)
	}
	var pages alloc.Pages
	defer func() { report(pages.Close()) }()
	if err := receivePages(socket, token, &pages); err != nil {
		return 0, fmt.Errorf("gpumem: import a buffer: %w", err)
	}
	d, err := s.open(ordinal)
	if err != nil {
		return 0, err
	}
	mapped, err := d.ImportPages(pages)
	if err != nil {
		return 0, err
	}
	err = s.sharing.locked(func() error {
		s.sharing.imports[mapped.Addr] = imported{mapped, d}
		return nil
	})
	if err != nil {
		return 0, errors.Join(err, mapped.Close())
	}
	return mapped.Addr, nil
}

// CloseImport waits for the device, and unmaps an imported buffer.
func (s *Service) CloseImport(p cuda.DevicePtr) error {
	var m imported
	err := s.sharing.locked(func() error {
		if m = s.sharing.imports[p]; m.device == nil {
			return fmt.Errorf("%w: no import starts at %#x", alloc.ErrUnknownAddress, p)
		}
		delete(s.sharing.imports, p)
		return nil
	})
	if err != nil {
		return err
	}
	if err = m.close(); err != nil { // it is still mapped, so the caller can try again
		_ = s.sharing.locked(func() error { // or else the allocator's Close unmaps it
			s.sharing.imports[p] = m
			return nil
		})
	}
	return err
}

func (m imported) close() error {
	m.device.heap.Device.ExpectUnseenWork() // C does not say which streams use an import
	return m.Close()
}
