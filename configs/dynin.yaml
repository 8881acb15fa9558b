# Dynin-Omni. The backbone sends its codes straight to the one decoder that a request needs.
name: dynin
stages:
  token2text: {uses: dynin_token2text, model: snu-aidas/Dynin-Omni, output: text}
  token2image: {uses: dynin_token2image, model: snu-aidas/Dynin-Omni, output: image}
  token2audio: {uses: dynin_token2audio, model: snu-aidas/Dynin-Omni, output: audio}
  detect: {uses: detector, devices: cpu, output: data, standalone: true}
edges:
  - {from: token2text, to: token2image}
  - {from: token2text, to: token2audio}
