//go:build linux

package service

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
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

// An exporter serves the buffers that this process has shared. Service.mu guards it.
type exporter struct {
	listener *net.UnixListener
	buffers  map[string]alloc.Buffer // by token
}

func (e *exporter) withdraw(token string) {
	if e != nil {
		delete(e.buffers, token)
	}
}

func (e *exporter) stop() {
	if e != nil {
		report(closeListener(e.listener))
	}
}

// Share returns the text by which another process can import the buffer at p.
func (s *Service) Share(p cuda.DevicePtr) (share string, err error) {
	err = s.locked(func() error {
		b, live := s.buffers[p]
		if !live {
			return errNoBuffer(p)
		}
		if b.pool != nil && b.pool.kind == PlainPool {
			return fmt.Errorf("%w: a plain pool's buffers are shared by cudaIpcGetMemHandle", alloc.ErrUnsupported)
		}
		if s.exports == nil {
			listener, err := listen(socketPrefix + rand.Text())
			if err != nil {
				return fmt.Errorf("gpumem: share a buffer: %w", err)
			}
			s.exports = &exporter{listener, map[string]alloc.Buffer{}}
			go s.serveImporters(listener)
		}
		if r := b.makeRare(); r.token == "" {
			r.token = rand.Text()
			s.buffers[p], s.exports.buffers[r.token] = b, b.Buffer
		}
		share = s.exports.listener.Addr().String() + " " + b.rare.token
		return nil
	})
	return share, err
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
	var b alloc.Buffer
	err = s.locked(func() error {
		if b = s.exports.buffers[string(token)]; b.Size() == 0 {
			return errors.New("the buffer has been freed")
		}
		return nil
	})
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
func (s *Service) OpenImport(ordinal cuda.Device, share string) (p cuda.DevicePtr, err error) {
	socket, token, _ := strings.Cut(share, " ")
	if !strings.HasPrefix(socket, socketPrefix) {
		return 0, fmt.Errorf("%w: that is not a share of gpumem's", alloc.ErrInvalid)
	}
	var pages alloc.Pages
	defer func() { report(pages.Close()) }()
	if err := receivePages(socket, token, &pages); err != nil {
		return 0, fmt.Errorf("gpumem: import a buffer: %w", err)
	}
	err = s.onDevice(ordinal, func(d *device) error {
		mapped, err := d.ImportPages(pages)
		if err == nil {
			p, s.imports[mapped.Addr] = mapped.Addr, imported{mapped, d}
		}
		return err
	})
	return p, err
}

// CloseImport waits for the device, and unmaps an imported buffer.
func (s *Service) CloseImport(p cuda.DevicePtr) error {
	var m imported
	err := s.locked(func() error {
		if m = s.imports[p]; m.device == nil {
			return fmt.Errorf("%w: no import starts at %#x", alloc.ErrUnknownAddress, p)
		}
		delete(s.imports, p)
		return nil
	})
	if err != nil {
		return err
	}
	return m.close()
}

func (m imported) close() error {
	m.device.heap.Device.ExpectUnseenWork() // C does not say which streams use an import
	return m.Close()
}
