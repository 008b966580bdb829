// An audio worklet that converts microphone input to 20 ms frames of 16-bit PCM at 8 kHz.
// It does its own resampling, because not every browser can connect a microphone to an 8 kHz AudioContext.

const OUTPUT_RATE_HZ = 8000;
const CUTOFF_HZ = 3650;
const FRAME_SAMPLES = 160;
const PHASE_COUNT = 64;

const DECIMATION_RATIO = sampleRate / OUTPUT_RATE_HZ;
const FILTER_HALF_LENGTH = Math.ceil(24 * DECIMATION_RATIO); // 24 output samples, in input samples
const NORMALISED_CUTOFF = (2 * CUTOFF_HZ) / sampleRate;

// A polyphase low-pass filter: one Hann-windowed sinc per fractional delay.
const FILTERS = Array.from({ length: PHASE_COUNT }, (_, phase) =>
  Float32Array.from({ length: 2 * FILTER_HALF_LENGTH }, (_, tap) => {
    const angle = Math.PI * (tap - FILTER_HALF_LENGTH + 1 - phase / PHASE_COUNT);
    const sinc = angle ? Math.sin(NORMALISED_CUTOFF * angle) / angle : NORMALISED_CUTOFF;
    return sinc * (0.5 + 0.5 * Math.cos(angle / FILTER_HALF_LENGTH));
  }),
);

class CaptureProcessor extends AudioWorkletProcessor {
  inputBuffer = [];
  inputOffset = 0; // The fractional index in inputBuffer at which the next output sample's filter starts.
  frame = [];

  process([[inputSamples]]) {
    this.inputBuffer.push(...(inputSamples ?? []));
    while (this.inputOffset + 2 * FILTER_HALF_LENGTH <= this.inputBuffer.length) {
      const start = Math.floor(this.inputOffset);
      const filter = FILTERS[Math.floor((this.inputOffset - start) * PHASE_COUNT)];
      let sum = 0;
      for (let tap = 0; tap < filter.length; tap++) sum += filter[tap] * this.inputBuffer[start + tap];
      this.frame.push(Math.round(32767 * Math.max(-1, Math.min(sum, 1))));
      if (this.frame.length === FRAME_SAMPLES) this.port.postMessage(Int16Array.from(this.frame.splice(0)));
      this.inputOffset += DECIMATION_RATIO;
    }
    const consumedSamples = this.inputBuffer.splice(0, Math.floor(this.inputOffset));
    this.inputOffset -= consumedSamples.length;
    return true;
  }
}

registerProcessor("capture", CaptureProcessor);
