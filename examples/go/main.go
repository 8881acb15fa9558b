// Streams text, saves speech and reassembles a large tensor from the pipeline in tones.yaml.
//
// usage: make && build/client ADDRESS TEXT FILE.wav
package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"log"
	"math"
	"os"

	pb "example/stagemeshv1"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
)

// Debian 12's gRPC encodes with a protobuf library older than its protoc-gen-go, and crashes on a
// oneof. A current gRPC needs no codec.
type codec struct{}

func (codec) Name() string                            { return "proto" }
func (codec) Marshal(v interface{}) ([]byte, error)   { return proto.Marshal(v.(proto.Message)) }
func (codec) Unmarshal(b []byte, v interface{}) error { return proto.Unmarshal(b, v.(proto.Message)) }
func init()                                           { encoding.RegisterCodec(codec{}) }

func main() {
	if len(os.Args) != 4 {
		log.Fatal("give an address, some text and a WAV file to write")
	}
	connection, err := grpc.Dial(os.Args[1], grpc.WithInsecure())
	check(err)
	defer connection.Close()
	ctx := context.Background()
	if token := os.Getenv("STAGEMESH_TOKEN"); token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+token)
	}
	width := &pb.Value{Kind: &pb.Value_IntValue{IntValue: 500_000}}
	stream, err := pb.NewMeshServiceClient(connection).Generate(ctx, &pb.GenerateRequest{
		Inputs: []*pb.Chunk{{Text: os.Args[2]}},
		Params: map[string]*pb.ValueMap{"embed": {Fields: map[string]*pb.Value{"width": width}}},
	})
	check(err)

	var sounds []*pb.Audio
	var tensors []*pb.Tensor
	var partial []byte
	for {
		response, err := stream.Recv()
		if err == io.EOF {
			break
		}
		check(err)
		// A message's fragment comes after its chunks.
		if fragment := response.Fragment; fragment != nil {
			partial = append(partial, fragment.Data...)
			if uint64(len(partial)) == fragment.TotalSize {
				whole := &pb.Chunk{}
				check(proto.Unmarshal(partial, whole))
				response.Chunks, partial = append(response.Chunks, whole), nil
			}
		}
		for _, chunk := range response.Chunks {
			fmt.Print(chunk.Text)
			if chunk.Audio != nil {
				sounds = append(sounds, chunk.Audio)
			}
			if chunk.Embeds != nil {
				tensors = append(tensors, chunk.Embeds)
			}
		}
	}
	fmt.Println()
	for _, tensor := range tensors {
		describe(tensor)
	}
	saveWAV(os.Args[3], sounds)
}

func describe(tensor *pb.Tensor) {
	if tensor.Dtype != pb.DType_D_TYPE_FLOAT32 {
		log.Fatalf("expected float32, got %v", tensor.Dtype)
	}
	sum := 0.0
	for i := 0; i < len(tensor.Data); i += 4 {
		sum += float64(math.Float32frombits(binary.LittleEndian.Uint32(tensor.Data[i:])))
	}
	fmt.Printf("tensor %dx%d, sum %.0f\n", tensor.Shape[0], tensor.Shape[1], sum)
}

func saveWAV(path string, sounds []*pb.Audio) {
	if len(sounds) == 0 {
		log.Fatal("no audio came")
	}
	var pcm []byte
	for _, sound := range sounds {
		pcm = append(pcm, sound.GetPcm()...)
	}
	size, rate, channels := uint32(len(pcm)), sounds[0].SampleRate, sounds[0].Channels
	if channels == 0 {
		channels = 1
	}
	var wav bytes.Buffer
	for _, field := range []interface{}{
		[]byte("RIFF"), 36 + size, []byte("WAVEfmt "), uint32(16), uint16(1), uint16(channels),
		rate, rate * channels * 2, uint16(channels * 2), uint16(16), []byte("data"), size, pcm,
	} {
		check(binary.Write(&wav, binary.LittleEndian, field))
	}
	check(os.WriteFile(path, wav.Bytes(), 0o644))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
