# Sesame's CSM, from the two stages in csm.py.
name: csm
stages:
  talker: {uses: csm:Talker, model: sesame/csm-1b}
  speaker: {uses: csm:Speaker, model: sesame/csm-1b, output: audio}
edges:
  - {from: talker, to: speaker, only: [data.codes, finish_reason]}
